// Each mutation takes one protection out of the built library, or out of the model of PostgreSQL. The
// simulator must fail with each, or it would not notice that protection's loss.

function replaceText(file, search, replacement) {
  return { file, search, replacement };
}

/** `failingSeed` is a seed that fails with the mutation. Find one with `--mutation <name> --count 2000`. */
export const MUTATIONS = {
  'queue-type-probe': {
    failingSeed: 1043,
    description: 'A queue that accepts a declaration without a type is taken to be classic',
    edits: [
      replaceText('rabbitmq/queue-arguments.js', "'x-queue-type': 'quorum'", ''),
      replaceText(
        'rabbitmq/queue-arguments.js',
        'await declare(declaration);',
        "await declare(declaration); args['x-queue-type'] ??= 'classic';",
      ),
    ],
  },
  'keep-alive': {
    failingSeed: 686,
    description: 'Internal queues are not kept in use under a policy with `expires`',
    edits: [replaceText('runtime/keep-alive-service.js', '!this.createIdleConsumers', 'true')],
  },
  'inferred-sink-limit': {
    failingSeed: 192,
    description: "A sink's depth becomes its limit when the broker seems to hold outputs",
    edits: [
      replaceText(
        'output/staged-transport.js',
        'epoch.watch.tick();',
        `epoch.watch.tick();
        if (this.obstacle && this.gauge.learnt === undefined && this.destination.queue) {
          this.gauge.depthOf(this.destination.queue).then((depth) => {
            this.gauge.learnt ??= depth > 0 ? Math.ceil(depth * 0.8) : undefined;
          }, ignore);
        }`,
      ),
      replaceText(
        'output/sink-gauge.js',
        'Math.min(messages, Math.max(1,',
        'Math.min(messages, this.learnt ?? Infinity, Math.max(1,',
      ),
    ],
  },
  fencing: {
    failingSeed: 462,
    description: 'The store accepts a commit from a replica that has lost its lease',
    edits: [replaceText('store/postgres-lease.js', '!this.renew()', '(this.renew(), false)')],
  },
  'commit-token': {
    failingSeed: 369,
    description: 'The store does not recognise a commit that is repeated after a lost reply',
    edits: [replaceText('store/postgres-lease.js', 'lane.lastToken === commit.token', 'false')],
  },
  'id-conflict-check': {
    failingSeed: 65,
    description: 'The store lets two replicas record one ID',
    edits: [replaceText('store/postgres-lease.js', 'keys.length > 0', 'false')],
  },
  epochs: {
    failingSeed: 52,
    description: 'Staged copies of an abandoned epoch are released',
    edits: [replaceText('output/epochs.js', 'return this.abandoned.some(', 'return [].some(')],
  },
  'durable-decision': {
    failingSeed: 304,
    description: 'Staged outputs are released before the decision is stored',
    edits: [
      replaceText(
        'output/staged-transport.js',
        'await this.epochs.decide(sequence)',
        'void this.epochs.decide(sequence)',
      ),
    ],
  },
  'journal-order': {
    failingSeed: 354,
    description: "The journal's writes do not wait for one another",
    edits: [
      replaceText('checkpoint/journal.js', 'this.last.then(work)', 'Promise.resolve().then(work)'),
    ],
  },
  'stored-outbox': {
    failingSeed: 93,
    description: 'A checkpoint does not store its outputs',
    edits: [
      replaceText(
        'checkpoint/checkpointer.js',
        'outbox.add(entries, writes)',
        'outbox.add(entries, new Map())',
      ),
    ],
  },
  'commit-record-recovery': {
    failingSeed: 982,
    description: "A new owner ignores the commit records of its lane's transactions",
    edits: [replaceText('runtime/task-lease.js', 'await recoverCommitRecords(', 'void (')],
  },
  'commit-record-offsets': {
    failingSeed: 3556,
    description: "A transaction does not store its message's stream offset",
    edits: [replaceText('input/stream-offsets.js', 'return isOwn ?', 'return false ?')],
  },
  'transaction-order': {
    failingSeed: 224,
    description: 'A transaction does not wait for the commit of earlier outcomes',
    edits: [
      replaceText(
        'checkpoint/collector.js',
        'if (this.committedCount > lastUncommittedIndex)',
        'if (true)',
      ),
    ],
  },
  'confirm-before-ack': {
    failingSeed: 1195,
    description: 'Inputs are acknowledged before their outputs are confirmed',
    edits: [
      replaceText(
        'runtime/session.js',
        'relay.publish(checkpoint.entries)',
        'void relay.publish(checkpoint.entries).catch(ignore)',
      ),
    ],
  },
  'holding-queue': {
    failingSeed: 216,
    description: 'Messages near the delivery limit stay in their queue',
    edits: [replaceText('input/source-queue.js', 'return limit < Infinity &&', 'return false &&')],
  },
  'broker-lock': {
    failingSeed: 1167,
    description: "A new owner does not wait for a fenced owner's messages",
    edits: [
      replaceText('runtime/task-lease.js', 'needsLock && !(lock ??= await takeLock())', 'false'),
    ],
  },
  'lane-recovery': {
    failingSeed: 259,
    description: "No replica delivers the outbox of another's abandoned lane",
    edits: [replaceText('runtime/adoption.js', 'sharing && !signal.aborted', 'false')],
  },
  'publishing-ids': {
    failingSeed: 1401,
    description: 'Outputs go over the stream protocol without publishing IDs',
    edits: [replaceText('output/stream-transport.js', 'outputs, publisher ?', 'outputs, false ?')],
  },
  'key-lock': {
    failingSeed: 3,
    description: 'Messages of one key run at the same time',
    edits: [replaceText('processing/scheduler.js', '&& keys.has(key)', '&& false')],
  },
  'lookup-barrier': {
    failingSeed: 17,
    description: "A look-up does not wait for its table's backlog",
    edits: [replaceText('processing/lookups.js', 'wait && !table.isCaughtUp', 'false')],
  },
  'shared-permits': {
    failingSeed: 6,
    description: 'Each replica has a rate limit of its own',
    edits: [replaceText('processing/rate-limiter.js', 'if (!this.shared)', 'if (true)')],
  },
  'stall-report': {
    failingSeed: 57,
    description: 'A failing store or broker does not show in health',
    edits: [replaceText('core/retrier.js', '>= this.grace', '>= Infinity')],
  },
  'drain-waits-for-sink': {
    failingSeed: 943,
    description: 'drain() does not wait for staged outputs',
    edits: [replaceText('runtime/drain.js', 'await relay.hasArrived()', 'true')],
  },
  'timer-release': {
    failingSeed: 24,
    description: "A sink's send timer outlives the app",
    edits: [replaceText('output/sender.js', 'clearTimeout(this.watchdog);', '')],
  },
  'claim-release': {
    failingSeed: 4,
    description: 'The loader keeps the dedup claim of each finished message',
    edits: [
      replaceText(
        'processing/loader.js',
        'this.dedup.release(claim)',
        '(this.claims ??= []).push(claim)',
      ),
    ],
  },
};
