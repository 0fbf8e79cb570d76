import type { Command } from 'commander';
import { askLanes } from '../admin/remote-admin.js';
import { acceptStore, copyStore, inspectStore, resetStore } from '../admin/stores.js';
import { hasCode } from '../core/errors.js';
import { quote } from '../core/text.js';
import { EmbeddedStore } from '../stores/embedded-store.js';
import {
  brokerFlags,
  type BrokerFlags,
  storeFlags,
  type StoreFlags,
  withAdminAccess,
  withBroker,
  withStore,
} from './access.js';
import { addMoveCommands } from './move-commands.js';
import { confirm, print, printJson, printTable } from './output.js';

interface Flags extends StoreFlags, BrokerFlags {
  json?: boolean;
  yes?: boolean;
  force?: boolean;
  options?: boolean;
}

/** Any other failure to reach the app says less than the store's own error. */
function rethrowAccessError(error: unknown): undefined {
  if (hasCode(error, 'ACCESS_REFUSED', 'INVALID_OPTIONS')) {
    throw error;
  }
  return undefined;
}

async function inspect(queue: string, flags: Flags): Promise<void> {
  const lanes = await withStore(flags, (store) => inspectStore(store, queue)).catch(
    async (error: unknown) => {
      // The app that has the store can count it.
      const asked =
        hasCode(error, 'BUSY', 'NOT_FOUND') &&
        (await withAdminAccess(flags, (access) => askLanes(access, queue)).catch(
          rethrowAccessError,
        ));
      if (asked && asked.length > 0) return asked;
      throw hasCode(error, 'BUSY')
        ? new Error(
            `The store of ${quote(queue)} is in use, and no app has answered through the broker. Check --url.`,
          )
        : error;
    },
  );
  if (flags.json) return printJson({ queue, lanes });
  printTable(
    ['LANE', 'STORE ID', 'COMMITS', 'CONSUMED', 'IDS', 'STATE KEYS', 'TIMED KEYS', 'OUTBOX'],
    lanes.map((it) => [
      it.lane,
      it.storeId ?? '-',
      it.commits,
      `${Math.round(it.consumedMs / 1000)} s`,
      it.ids,
      it.stateKeys,
      it.dueKeys,
      it.outboxEntries,
    ]),
  );
}

async function reset(queue: string, flags: Flags, command: Command): Promise<void> {
  await confirm(command, [`delete the IDs, state and timers of ${quote(queue)} for good`]);
  await withStore(flags, async (store) => {
    const { hadStore } = await withBroker(flags, (broker) =>
      resetStore(store, broker, queue, flags.force ?? false),
    );
    if (flags.json) printJson({ queue, location: store.location, hadStore });
    else if (hadStore)
      print(`deleted the store of ${quote(queue)} in ${store.location}, and its marker`);
    else
      print(
        `found no store for ${quote(queue)} in ${store.location}. Deleted its marker, so the app will accept whichever store it finds`,
      );
  });
}

async function accept(queue: string, flags: Flags, command: Command): Promise<void> {
  const effect = flags.options
    ? `the next options of ${quote(queue)} will not be checked against its stored data`
    : `${quote(queue)} will go on from this store. What was handled since its backup is missing from its IDs and state`;
  await confirm(command, [`accept the store as it is: ${effect}`]);
  await withStore(flags, async (store) => {
    await withBroker(flags, (broker) => acceptStore(store, broker, queue, flags.options ?? false));
    if (flags.json) printJson({ queue, location: store.location });
    else print(`accepted the store in ${store.location}: ${effect}`);
  });
}

async function copy(queue: string, flags: Flags, command: Command): Promise<void> {
  if (!flags.postgres) command.error('error: give the target with --postgres');
  const copied = await withStore(flags, (target) =>
    copyStore(new EmbeddedStore(flags), target, queue),
  );
  if (flags.json) printJson({ queue, ...copied });
  else
    print(
      `copied ${copied.ids} IDs and ${copied.entries} other entries. Start the app with the PostgresStore now`,
    );
}

export function addStoreCommands(program: Command): void {
  const group = program
    .command('store')
    .description('inspect a store, or change that of a stopped app');
  const command = (name: string, description: string): Command =>
    storeFlags(
      group
        .command(name)
        .description(description)
        .argument('<queue>', 'the source queue, or one partition'),
    ).option('--json', 'print JSON');

  brokerFlags(
    command('inspect', 'count what a store holds, whether or not the app is running'),
  ).action(inspect);
  brokerFlags(command('reset', "delete a queue's store, and its marker in the broker"))
    .option('--yes', 'do not ask')
    .option('--force', 'even if the store is corrupt or has outputs to deliver')
    .action(reset);
  brokerFlags(command('accept', 'go on from a store that was restored from a backup'))
    .option('--yes', 'do not ask')
    .option('--options', 'instead, go on with options that the stored data does not fit')
    .action(accept);
  command('copy', 'copy an embedded store into PostgreSQL').action(copy);
  addMoveCommands(group);
}
