import type { VNode } from 'preact';
import type { InFlightReport, PendingMessage } from '../src/core/reports.js';
import type { Results } from '../src/dashboard/calls.js';
import { useLive, useTask } from './api.js';
import { Chart, type Lines } from './chart.js';
import { count, links, moment, plural, span } from './format.js';
import { KeyLookup } from './key.js';
import { Card, Empty, Figures, Freshness, Problem, StateBadge, Table } from './parts.js';

const TRAFFIC: Lines = [
  { of: 'received', label: 'In', colour: '--accent' },
  { of: 'published', label: 'Out', colour: '--good' },
];
const FAILURES: Lines = [
  { of: 'retries', label: 'Retries', colour: '--warn' },
  { of: 'deadLetters', label: 'Dead letters', colour: '--bad' },
];
const ORDER: PendingMessage['state'][] = ['retrying', 'running', 'delayed', 'waiting'];
const MOODS = { retrying: 'warn', running: 'good', delayed: 'warn', waiting: 'calm' };

function Pending({ pending, outbox }: InFlightReport): VNode {
  if (pending.length === 0 && outbox > 0)
    return (
      <Empty>
        No handler is running. {plural(outbox, 'output')} must reach a sink before the messages are
        acknowledged.
      </Empty>
    );
  if (pending.length === 0) return <Empty>Nothing is running or waiting at the moment.</Empty>;
  return (
    <Table
      label="Table of messages in flight"
      columns={['State', '#Age', 'ID', 'Key', 'Handler', '#Attempt', 'Last error']}
    >
      {pending
        .toSorted((a, b) => ORDER.indexOf(a.state) - ORDER.indexOf(b.state))
        .map((it, at) => (
          <tr key={at}>
            <td class="tight">
              <span class={`badge ${MOODS[it.state]}`}>{it.state}</span>
              {it.dueInMs ? <small> for {span(it.dueInMs)}</small> : undefined}
            </td>
            <td class="number">{span(it.ageMs)}</td>
            <td>
              <code>{it.id}</code>
            </td>
            <td>
              <code>{it.key}</code>
            </td>
            <td>{it.handler}</td>
            <td class="number">{it.attempt}</td>
            <td class="prose">{it.lastError}</td>
          </tr>
        ))}
    </Table>
  );
}

function Instances({ instances, owners }: InFlightReport): VNode {
  if (instances.length === 0)
    return <Empty>No instance that consumes this source has answered.</Empty>;
  const ownedBy = (instance: string | null): string =>
    owners?.flatMap((it, index) => (it === instance ? index : [])).join(', ') ?? '';
  return (
    <>
      <Problem>{ownedBy(null) && `No instance has the partitions ${ownedBy(null)}.`}</Problem>
      <Table
        label="Table of instances"
        columns={['Instance', 'State', '#In flight', ...(owners ? ['Partitions'] : [])]}
      >
        {instances.map(({ instance, state, inFlight }) => (
          <tr key={instance}>
            <th scope="row">
              <code>{instance}</code>
            </th>
            <td>
              <StateBadge of={{ state, oldestMs: undefined }} />
            </td>
            <td class="number">{count(inFlight)}</td>
            {owners && <td class="prose">{ownedBy(instance)}</td>}
          </tr>
        ))}
      </Table>
    </>
  );
}

function Contents({ report }: { report: Results['source'] }): VNode {
  const { name, queue, guarantee, handlers, reasons, watermark, history } = report;
  return (
    <>
      <p class="subtitle">
        {report.isStream ? 'Stream' : 'Queue'} <code>{queue}</code> · {guarantee} ·{' '}
        {handlers.join(', ')}
      </p>
      <Problem>
        {reasons.length > 0 && (
          <ul>
            {reasons.map((it) => (
              <li key={it}>{it}</li>
            ))}
          </ul>
        )}
      </Problem>
      <Figures
        of={{
          [report.isStream ? 'Stream lag' : 'Backlog']: count(report.backlog ?? report.streamLag),
          'In flight': count(report.inFlight),
          'Delayed retries': count(report.delayed),
          Outbox: count(report.outbox),
          'Watermark lag': watermark && (
            <span title={moment(watermark)}>{span(report.watermarkLagMs)}</span>
          ),
          'Dead letters': (
            <a class={report.deadLetters ? 'alarm' : ''} href={links.letters(name)}>
              {count(report.deadLetters)}
            </a>
          ),
        }}
      />
      <div class="pair">
        <Card title="Messages a second">
          <Chart history={history} lines={TRAFFIC} />
        </Card>
        <Card title="Failures a second">
          <Chart history={history} lines={FAILURES} />
        </Card>
      </div>
      <Card title="In flight" tools={<small>The oldest of each state</small>}>
        <Pending {...report} />
      </Card>
      <div class="pair">
        <Card title="Instances">
          <Instances {...report} />
        </Card>
        {report.isStateful && (
          <Card title="State by key">
            <KeyLookup source={name} />
          </Card>
        )}
      </div>
    </>
  );
}

export function SourceScreen({ source }: { source: string }): VNode {
  const live = useLive({ do: 'source', source });
  const task = useTask();
  const report = live.result;
  const isPaused = report?.instances.some(({ state }) => state === 'paused') ?? false;
  const toggle = (): void =>
    void (task.isBusy || task.run({ do: 'pause', source, isPaused: !isPaused }).then(live.refresh));
  return (
    <>
      <div class="title">
        <h1>{source}</h1>
        {report && <StateBadge of={report} />}
        <div class="actions">
          <a class="button" href={links.letters(source)}>
            Dead letters
          </a>
          {report && !report.isReadOnly && (
            <button class="primary" aria-busy={task.isBusy} onClick={toggle}>
              {isPaused ? 'Resume' : 'Pause'}
            </button>
          )}
        </div>
      </div>
      <Freshness {...live} />
      <Problem>{task.error}</Problem>
      {report && <Contents report={report} />}
    </>
  );
}
