// The store commands that move a source: to another count of partitions, or to another place in its stream.
import { resolve } from 'node:path';
import { pathToFileURL } from 'node:url';
import { type Command, InvalidArgumentError, Option } from 'commander';
import type { KeyFinder, KeyRule } from '../admin/repartition/messages.js';
import { repartition } from '../admin/repartition/repartition.js';
import { seek, type SeekRequest } from '../admin/seek.js';
import { decoderOf } from '../codecs/codecs.js';
import { LIMITS } from '../core/limits.js';
import { names } from '../core/names.js';
import { listNames, printable, quote, shellWord } from '../core/text.js';
import {
  brokerFlags,
  type BrokerFlags,
  storeFlags,
  type StoreFlags,
  withBroker,
  withStore,
} from './access.js';
import { confirm, drawProgress, print, printJson, wholeNumber } from './output.js';

interface Flags extends StoreFlags, BrokerFlags {
  json?: boolean;
  state?: string;
}

interface RepartitionFlags extends Flags {
  to: number;
  keyField?: string[];
  keyHeader?: string[];
  keyModule?: string[];
  deadLetterQueue?: string[];
}

interface SeekFlags extends Flags {
  to: SeekRequest['to'];
  reader?: string;
  keepState?: boolean;
  clearState?: boolean;
  sameIds?: boolean;
}

/** A flag's value is for every queue, or for one if it is `<queue>=<value>`. */
function valueFor(
  queue: string,
  queues: readonly string[],
  values: readonly string[] = [],
): string | undefined {
  const own = values.find((it) => it.startsWith(`${queue}=`));
  return (
    own?.slice(queue.length + 1) ??
    values.find((it) => !queues.some((one) => it.startsWith(`${one}=`)))
  );
}

async function keyRuleOf(
  queue: string,
  queues: readonly string[],
  flags: RepartitionFlags,
): Promise<KeyRule | undefined> {
  const [path, header, file] = [flags.keyField, flags.keyHeader, flags.keyModule].map((it) =>
    valueFor(queue, queues, it),
  );
  if (header !== undefined)
    return { header, find: ({ properties }) => properties.headers?.[header] };
  if (file !== undefined) {
    const { default: find } = (await import(pathToFileURL(resolve(file)).href)) as {
      default?: unknown;
    };
    if (typeof find === 'function') return { find: find as KeyFinder };
    throw new Error(
      `The default export of ${quote(file)} must be a function from a message to its key.`,
    );
  }
  if (path === undefined) return undefined;
  const decode = decoderOf({ codec: 'json' });
  const find: KeyFinder = (message) =>
    path
      .split('.')
      .reduce((value, name) => (value as Record<string, unknown>)[name], decode(message).value);
  return { field: path, find };
}

async function runRepartition(
  sources: string[],
  flags: RepartitionFlags,
  command: Command,
): Promise<void> {
  if (flags.to < 1 || flags.to > LIMITS.partitions)
    command.error(`error: --to must be from 1 to ${LIMITS.partitions}`);
  if (sources.length > 1 && !flags.state)
    command.error('error: several queues move together only if they share a state. Pass --state');
  const rules = await Promise.all(sources.map((it) => keyRuleOf(it, sources, flags)));
  const given = (flag: string, values: string | string[] = []): string[] =>
    [values].flat().flatMap((it) => [flag, it]);
  const words = [
    ...[...sources, '--to', String(flags.to), ...given('--state', flags.state)],
    ...[...given('--key-field', flags.keyField), ...given('--key-header', flags.keyHeader)],
    ...[
      ...given('--key-module', flags.keyModule),
      ...given('--dead-letter-queue', flags.deadLetterQueue),
    ],
  ];
  const request = {
    command: words.map(shellWord).join(' '),
    sources,
    stateName: flags.state,
    to: flags.to,
    keyRuleOf: (source: string) => rules[sources.indexOf(source)],
    deadLetterQueueOf: (source: string) =>
      valueFor(source, sources, flags.deadLetterQueue) ?? names.deadLetter(source),
  };
  const result = await withStore(flags, (store) =>
    withBroker(flags, (broker) =>
      repartition(store, broker, request, (effects) => confirm(command, effects), drawProgress),
    ),
  );
  if (flags.json) return printJson(result);
  if (result.keyless > 0) print(`${result.keyless} messages had no key, and went to any partition`);
  print(
    printable(
      `${listNames(sources)}: ${result.to} partitions. Start the app and its producers with that count`,
    ),
  );
}

function position(text: string): SeekRequest['to'] {
  if (text === 'first' || text === 'next') return text;
  if (/^\d+$/.test(text)) return Number(text);
  if (/^\d{4}-\d\d-\d\dT.*(Z|[+-]\d\d:\d\d)$/.test(text) && Date.parse(text) >= 0)
    return new Date(text);
  throw new InvalidArgumentError(
    'Expected "first", "next", an offset, or a time with a zone, such as 2027-01-31T00:00:00Z.',
  );
}

async function runSeek(queue: string, flags: SeekFlags, command: Command): Promise<void> {
  const { to, reader, state: stateName, keepState, clearState, sameIds = false } = flags;
  const request: SeekRequest = {
    queue,
    to,
    reader,
    stateName,
    sameIds,
    state: clearState ? 'clear' : keepState ? 'keep' : undefined,
  };
  const offset = await withStore(flags, (store) =>
    withBroker(flags, (broker) =>
      seek(store, broker, request, (effects) => confirm(command, effects), drawProgress),
    ),
  );
  if (flags.json) printJson({ queue, offset });
  else print(`${quote(queue)} will be read from offset ${offset}`);
}

export function addMoveCommands(group: Command): void {
  const command = (name: string, description: string): Command =>
    brokerFlags(storeFlags(group.command(name).description(description)))
      .option('--state <name>', "the handlers' state.name, if they have one")
      .option('--yes', 'do not ask')
      .option('--json', 'print JSON');
  const add = (value: string, earlier: string[] = []): string[] => [...earlier, value];

  command(
    'repartition',
    'move state, IDs and messages to a new count of partitions. Run it again to finish after an interruption',
  )
    .argument('<queues...>', 'the source queue, or all that share a state')
    .requiredOption('--to <count>', 'the new count', wholeNumber)
    .option('--key-field <path>', 'where a JSON body has its key, such as customer.id', add)
    .option('--key-header <name>', 'the header that has the key', add)
    .option(
      '--key-module <file>',
      'a module whose default export gives the key of { body, properties, envelope }',
      add,
    )
    .option('--dead-letter-queue <name>', 'default: <queue>.dead-letter', add)
    .addHelpText(
      'after',
      '\nThe last four flags can be given for each queue, as in --key-field payments=orderId.',
    )
    .action(runRepartition);

  command('seek', "move a stream's reader to a time or an offset")
    .argument('<queue>', 'the stream, or one partition')
    .requiredOption(
      '--to <position>',
      '"first", "next", an offset, or an ISO 8601 time with a zone',
      position,
    )
    .option('--reader <name>', "the source's stream.reader")
    .addOption(new Option('--keep-state', 'go on with the present state').conflicts('clearState'))
    .option('--clear-state', 'delete all state, timers and windows')
    .option('--same-ids', 'give outputs the IDs that they had before')
    .action(runSeek);
}
