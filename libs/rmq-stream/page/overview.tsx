import type { VNode } from 'preact';
import { useState } from 'preact/hooks';
import type { Overview } from '../src/core/reports.js';
import { useLive } from './api.js';
import { count, links, rate, span } from './format.js';
import { Graph } from './graph.js';
import { Card, Empty, Figures, Freshness, moodOf, Problem, StateBadge, Table } from './parts.js';

type Source = Overview['sources'][number];

const URGENCY = ['bad', 'warn', 'good', 'calm'];
const MOST_TROUBLES = 5;

function Troubles({ sources, sinks }: Overview): VNode {
  const ofSources = sources.flatMap(({ reasons }) => reasons);
  const all = [
    ...sources.flatMap(({ name, reasons }) =>
      reasons.map((it) => (
        <li>
          <a href={links.source(name)}>{name}</a>: {it}
        </li>
      )),
    ),
    ...sinks.flatMap(({ name, reasons }) =>
      reasons
        .filter((it) => !ofSources.includes(it))
        .map((it) => (
          <li>
            Sink {name}: {it}
          </li>
        )),
    ),
  ];
  const more = all.length > MOST_TROUBLES && <li>And {all.length - MOST_TROUBLES} more.</li>;
  return (
    <Problem>
      {all.length > 0 && (
        <ul>
          {all.slice(0, MOST_TROUBLES)}
          {more}
        </ul>
      )}
    </Problem>
  );
}

function Sources({ sources }: { sources: readonly Source[] }): VNode {
  const urgency = (it: Source): number => URGENCY.indexOf(moodOf(it));
  return (
    <Table
      label="Table of sources"
      columns={[
        'Source',
        'State',
        '#In',
        '#Out',
        '#Backlog',
        '#In flight',
        '#Oldest running',
        '#Dead letters',
      ]}
    >
      {sources
        .toSorted((a, b) => urgency(a) - urgency(b))
        .map((it) => (
          <tr key={it.name}>
            <th scope="row">
              <a href={links.source(it.name)}>{it.name}</a>
            </th>
            <td>
              <StateBadge of={it} />
            </td>
            <td class="number">{rate(it.rates.received)}</td>
            <td class="number">{rate(it.rates.published)}</td>
            <td class="number">{count(it.backlog ?? it.streamLag)}</td>
            <td class="number">{count(it.inFlight)}</td>
            <td class="number">{span(it.oldestMs)}</td>
            <td class="number">
              {it.deadLetters ? (
                <a class="alarm" href={links.letters(it.name)}>
                  {count(it.deadLetters)}
                </a>
              ) : (
                count(it.deadLetters)
              )}
            </td>
          </tr>
        ))}
    </Table>
  );
}

function Contents({ overview }: { overview: Overview }): VNode {
  const [filter, setFilter] = useState('');
  const { sources, sinks, outbox } = overview;
  const total = (of: (source: Source) => number | undefined): number | undefined =>
    sources.some((it) => of(it) !== undefined)
      ? sources.reduce((sum, it) => sum + (of(it) ?? 0), 0)
      : undefined;
  const shown = sources.filter((it) =>
    [it.name, it.queue, ...it.handlers].join('\n').toLowerCase().includes(filter.toLowerCase()),
  );
  const search = (
    <input
      type="search"
      aria-label="Filter by source, queue or handler"
      placeholder="Filter by name"
      onInput={(event) => setFilter(event.currentTarget.value)}
    />
  );
  return (
    <>
      <Troubles {...overview} />
      <Figures
        of={{
          In: rate(total((it) => it.rates.received) ?? 0),
          Out: rate(total((it) => it.rates.published) ?? 0),
          Backlog: count(total((it) => it.backlog ?? it.streamLag)),
          'In flight': count(total((it) => it.inFlight)),
          'Dead letters': count(total((it) => it.deadLetters)),
          'Outbox table': outbox && count(outbox.backlog),
        }}
      />
      <Card title="Flow" tools={sources.length > 0 && search}>
        {shown.length > 0 ? (
          <Graph sources={shown} sinks={sinks} />
        ) : (
          <Empty>
            {sources.length > 0
              ? 'No source matches the filter.'
              : 'This app has no sources. Add one to the options of RmqStreamModule.'}
          </Empty>
        )}
      </Card>
      {shown.length > 0 && (
        <Card title="Sources">
          <Sources sources={shown} />
        </Card>
      )}
    </>
  );
}

export function OverviewScreen(): VNode {
  const live = useLive({ do: 'overview' });
  return (
    <>
      <div class="title">
        <h1>Overview</h1>
        {live.result?.isReadOnly && <span class="badge calm">read-only</span>}
      </div>
      <Freshness {...live} />
      {live.result && <Contents overview={live.result} />}
    </>
  );
}
