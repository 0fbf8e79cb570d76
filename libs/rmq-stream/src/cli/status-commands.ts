import type { Command } from 'commander';
import { askKey, askStatus, askToPause } from '../admin/remote-admin.js';
import { shortDuration } from '../core/durations.js';
import type { InFlightReport } from '../core/reports.js';
import { quote, toJson } from '../core/text.js';
import {
  addStoreLocationFlags,
  brokerFlags,
  type BrokerFlags,
  type StoreFlags,
  withAdminAccess,
} from './access.js';
import { print, printFields, printJson, printTable } from './output.js';

interface Flags extends BrokerFlags, StoreFlags {
  json?: boolean;
}

function printStatus(queue: string, report: InFlightReport): void {
  const { state, reasons, rates, instances, owners, watermark, watermarkLagMs, pending } = report;
  const owned = (instance: string): string =>
    owners?.flatMap((it, index) => (it === instance ? index : [])).join(' ') ?? '';
  const unowned = owners?.flatMap((it, index) => (it ? [] : index)) ?? [];
  printFields({
    queue,
    state: [state, ...reasons].join('\n'),
    'a second': `${Math.round(rates.received)} in, ${Math.round(rates.published)} out`,
    backlog: report.backlog,
    'stream lag': report.streamLag,
    'in flight': report.inFlight,
    delayed: report.delayed,
    outbox: report.outbox,
    'dead letters': report.deadLetters,
    watermark: watermark && `${watermark}, ${shortDuration(watermarkLagMs!)} behind`,
    'no owner': unowned.length > 0 ? `partitions ${unowned.join(' ')}` : undefined,
  });
  print('');
  printTable(
    ['INSTANCE', 'STATE', 'IN FLIGHT', owners ? 'PARTITIONS' : ''],
    instances.map((it) => [it.instance, it.state, it.inFlight, owned(it.instance)]),
  );
  if (pending.length === 0) return;
  print('');
  printTable(
    ['STATE', 'AGE', 'ID', 'KEY', 'HANDLER', 'ATTEMPT', 'LAST ERROR'],
    pending.map((it) => [
      it.state,
      shortDuration(it.ageMs),
      it.id ?? '',
      it.key ?? '',
      it.handler ?? '',
      it.attempt,
      it.lastError ?? '',
    ]),
  );
}

async function status(queues: string[], flags: Flags): Promise<void> {
  const reports = await withAdminAccess(flags, (access) =>
    Promise.all(queues.map((queue) => askStatus(access, queue))),
  );
  // A report has reasons if the source is stalled, or if it omits a replica that may be.
  if (reports.some(({ reasons }) => reasons.length > 0)) process.exitCode = 1;
  if (flags.json)
    return printJson(
      Object.fromEntries(reports.map((it, at) => [queues[at], { ...it, history: undefined }])),
    );
  reports.forEach((report, at) => (at > 0 && print('\n'), printStatus(queues[at]!, report)));
}

async function showKey(queue: string, key: string, flags: Flags): Promise<void> {
  const report = await withAdminAccess(flags, (access) => askKey(access, queue, key));
  if (flags.json) return printJson(report);
  const lines = (all: readonly string[]): string => all.join('\n') || 'none';
  printFields({
    key,
    partition: report.partition,
    state: report.state === undefined ? 'none' : toJson(report.state, 2),
    timers: lines(report.timers.map(({ name, at }) => `${at}  ${name}`)),
    windows: lines(
      report.windows.map(({ start, end, value }) => `${start} to ${end}  ${toJson(value)}`),
    ),
    delayed: report.delayed,
  });
}

async function setPaused(queue: string, isPaused: boolean, flags: Flags): Promise<void> {
  const instances = await withAdminAccess(flags, (access) => askToPause(access, queue, isPaused));
  if (flags.json) return printJson({ queue, isPaused, instances });
  print(
    `${quote(queue)} is ${isPaused ? 'paused' : 'running'} on ${instances} instance${instances === 1 ? '' : 's'}`,
  );
}

function addAccessFlags(command: Command): Command {
  return addStoreLocationFlags(brokerFlags(command));
}

export function addStatusCommands(program: Command): void {
  addAccessFlags(
    program
      .command('status')
      .description(
        'ask a running app what is in flight. Exits with 1 if a source is stalled or a replica is omitted',
      ),
  )
    .argument('<queues...>', 'the source queues')
    .option('--json', 'print JSON')
    .action(status);
  addAccessFlags(
    program.command('key').description("ask a running app for a key's state, timers and windows"),
  )
    .argument('<queue>', 'the source queue')
    .argument('<key>', "what the handler's key function gives")
    .option('--json', 'print JSON')
    .action(showKey);
  for (const [name, description] of [
    ['pause', 'stop a source from taking messages, on every instance that runs now'],
    ['resume', 'let a paused source go on'],
  ] as const)
    addAccessFlags(program.command(name).description(description))
      .argument('<queue>', 'the source queue')
      .option('--json', 'print JSON')
      .action((queue: string, flags: Flags) => setPaused(queue, name === 'pause', flags));
}
