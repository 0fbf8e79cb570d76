// Preloaded into the scenario's app and CLI processes. It shifts the clock, logs store writes and sets failpoints.
import { appendFileSync } from 'node:fs';
import { EmbeddedStore } from 'nestjs-rmq-stream';
import { PostgresStore } from 'nestjs-rmq-stream/postgres';
import { MessageMover } from '../../../dist/esm/admin/repartition/messages.js';
import { Epochs } from '../../../dist/esm/output/epochs.js';

const { clockOffsetMs, writeLogPath, failpoints } = JSON.parse(process.env.INSTRUMENTATION);

/** Replaces a method with `wrapper`, which gets the original method and its arguments. */
function wrapMethod(target, name, wrapper) {
  const original = target[name];
  target[name] = function (...args) {
    return wrapper.call(this, () => original.apply(this, args), ...args);
  };
}

function blockAtFailpoint(name) {
  console.log(`reached failpoint ${name}`);
  return new Promise(() => {});
}

function logWrites(commit, { writes }) {
  for (const [key, value] of writes) {
    if (value) {
      appendFileSync(writeLogPath, `${JSON.stringify([key, value.toString('base64')])}\n`);
    }
  }
  return commit();
}

wrapMethod(Date, 'now', (getTime) => getTime() + clockOffsetMs);

for (const { prototype } of [EmbeddedStore, PostgresStore]) {
  wrapMethod(prototype, 'acquire', async (acquire, storeName) => {
    // Without the lease of their topic, the rows of `sendOnCommit` stay in the outbox table.
    if (failpoints && storeName.includes('send-on-commit')) {
      return undefined;
    }
    const lease = await acquire();
    if (lease) {
      wrapMethod(lease, 'commit', logWrites);
    }
    return lease;
  });
}

if (failpoints) {
  wrapMethod(Epochs.prototype, 'decide', async function (decide) {
    if (this.writer.includes('staged-undecided')) {
      await blockAtFailpoint('staged-undecided');
    }
    await decide();
    if (this.writer.includes('staged-decided')) {
      await blockAtFailpoint('staged-decided');
    }
  });
  wrapMethod(MessageMover.prototype, 'moveQueued', (moveQueued, partition) => {
    if (partition === 1) {
      process.kill(process.pid, 'SIGKILL');
    }
    return moveQueued();
  });
}
