import { readFileSync } from 'node:fs';
import { type Command, Option } from 'commander';
import { names } from '../core/names.js';
import { quote, toJson } from '../core/text.js';
import { type DeadLetterFilter, DeadLetterQueue } from '../dead-letters/dead-letter-queue.js';
import { replaceBody } from '../dead-letters/edit.js';
import { REASONS } from '../dead-letters/letter.js';
import { brokerFlags, type BrokerFlags, withBroker } from './access.js';
import {
  confirm,
  drawProgress,
  print,
  printFields,
  printJson,
  printTable,
  showBody,
  wholeNumber,
} from './output.js';

interface Flags extends BrokerFlags, DeadLetterFilter {
  deadLetterQueue?: string;
  json?: boolean;
  all?: boolean;
  late?: boolean;
  body?: string;
  yes?: boolean;
  limit: number;
}

const INTERRUPTED = 130;

function withLetters<T>(
  queue: string,
  flags: Flags,
  work: (letters: DeadLetterQueue) => Promise<T>,
): Promise<T> {
  return withBroker(flags, (broker) =>
    work(
      new DeadLetterQueue(flags.deadLetterQueue ?? names.deadLetter(queue), queue, (connection) => {
        if (connection === undefined) return broker;
        throw new Error(
          `It goes to the connection ${quote(connection)}. Replay it with RmqSource.replayDeadLetters().`,
        );
      }),
    ),
  );
}

function notFound(id: string): Error {
  return new Error(`No dead letter has the ID ${quote(id)}.`);
}

async function list(queue: string, flags: Flags): Promise<void> {
  const { reason, id, limit } = flags;
  const { letters: shown, total } = await withLetters(queue, flags, (letters) =>
    letters.search({ reason, id, limit }),
  );
  if (flags.json)
    return printJson({
      total,
      letters: shown.map((letter) => ({ ...letter, ...showBody(letter.body) })),
    });
  if (shown.length > 0) {
    printTable(
      ['ID', 'FAILED AT', 'CORRELATION ID', 'REASON', 'ATTEMPTS', 'ERROR'],
      shown.map((it) => [
        it.id,
        it.failedAt,
        it.properties.correlationId ?? '',
        it.reason,
        it.attempts,
        it.error,
      ]),
    );
  }
  print(
    `${total} dead letter${total === 1 ? '' : 's'}${total > shown.length ? `, the first ${shown.length} shown` : ''}`,
  );
}

async function show(queue: string, id: string, flags: Flags): Promise<void> {
  const [letter] = await withLetters(queue, flags, (letters) => letters.list({ id, limit: 1 }));
  if (!letter) throw notFound(id);
  const shown = { ...letter, ...showBody(letter.body) };
  if (flags.json) return printJson(shown);
  printFields({ ...shown, properties: toJson(shown.properties) });
}

/** Checks that some letters or all are chosen, and gives a signal that aborts on an interrupt. */
function choose({ all, reason, id }: Flags, command: Command): AbortSignal {
  if (Boolean(all) === ((reason ?? id) !== undefined))
    command.error('error: give --all, or else --reason or --id');
  const interrupt = new AbortController();
  for (const signal of ['SIGINT', 'SIGTERM']) process.once(signal, () => interrupt.abort());
  return interrupt.signal;
}

async function discard(queue: string, flags: Flags, command: Command): Promise<void> {
  const { reason, id } = flags;
  const signal = choose(flags, command);
  const which = [
    reason && `the reason ${reason}`,
    id !== undefined && `the ID ${quote(id)}`,
  ].filter(Boolean);
  await confirm(command, [
    `delete for good ${flags.all ? 'all' : 'the'} dead letters of ${quote(queue)}${flags.all ? '' : ` with ${which.join(' and ')}`}`,
  ]);
  const discarded = await withLetters(queue, flags, (letters) =>
    letters.discard({ reason, id, signal, onProgress: drawProgress }),
  );
  if (flags.json) printJson({ discarded, interrupted: signal.aborted });
  else print(`${discarded} discarded`);
  if (signal.aborted) process.exitCode = INTERRUPTED;
  else if (id !== undefined && discarded === 0) throw notFound(id);
}

async function replay(queue: string, flags: Flags, command: Command): Promise<void> {
  const { reason, id } = flags;
  const signal = choose(flags, command);
  const body =
    flags.body === undefined ? undefined : readFileSync(flags.body === '-' ? 0 : flags.body);
  const options = { reason, id, late: flags.late, signal, onProgress: drawProgress };
  const report = await withLetters(queue, flags, (letters) =>
    body
      ? letters.replayEdited(options, (original) => replaceBody(original, body))
      : letters.replay(options),
  );
  const interrupted = signal.aborted;
  if (flags.json) printJson({ ...report, interrupted });
  else {
    if (report.failed.length > 0)
      printTable(
        ['NOT REPLAYED', 'WHY'],
        report.failed.map((it) => [it.id, it.error]),
      );
    print(
      `${report.replayed} replayed, ${report.failed.length} failed${interrupted ? '; interrupted, and the rest stay in the queue' : ''}`,
    );
  }
  if (interrupted) process.exitCode = INTERRUPTED;
  else if (report.failed.length > 0) process.exitCode = 1;
  else if (id !== undefined && report.replayed === 0) throw notFound(id);
}

export function addDeadLetterCommands(program: Command): void {
  const group = program
    .command('dead-letters')
    .description('list, show, replay and discard dead letters');
  const command = (name: string, description: string): Command =>
    brokerFlags(
      group.command(name).description(description).argument('<queue>', 'the source queue'),
    )
      .option('--dead-letter-queue <name>', 'default: <queue>.dead-letter')
      .option('--json', 'print JSON');
  const filtered = (it: Command): Command =>
    it
      .addOption(new Option('--reason <reason>', 'only those with this reason').choices(REASONS))
      .option('--id <id>', "only those with this letter's, correlation or message ID");

  filtered(command('list', 'list dead letters, and leave them in their queue'))
    .option('--limit <count>', 'how many to show', wholeNumber, 100)
    .action(list);
  command('show', 'print one dead letter in full')
    .argument('<id>', "the letter's, correlation or message ID")
    .action(show);
  filtered(
    command('replay', 'send inputs back to their source, and parked outputs on to their sink'),
  )
    .option('--all', 'every dead letter')
    .option('--late', 'also those that were late, once window.late names a sink')
    .option(
      '--body <file>',
      "with --id: send this file, or - for standard input, in place of the letter's body",
    )
    .action(replay);
  filtered(command('discard', 'delete dead letters'))
    .option('--all', 'every dead letter')
    .option('--yes', 'do not ask')
    .action(discard);
}
