import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { crc32 } from 'node:zlib';
import { pack, unpack } from '../../dist/esm/codecs/packs.js';
import { deserialize } from '../../dist/esm/core/serial.js';
import { Client } from '../support/client.js';
import { readAll } from '../support/streams.js';
import { describePendingWaits, seeded, trackWait, until } from '../support/wait.js';
import { check } from './checker.js';
import { Worker } from './worker-process.js';
import { expectationsOf, GRACE, numbersOf, valueOf, WINDOW } from './workload.js';

export const LONG = process.env.CHAOS === 'long';
export const SEED = Number(process.env.CHAOS_SEED ?? 1);
/** How many faults the short and the long run inject. */
export const times = (short, long) => (LONG ? long : short);
export const EXACT = { lost: 0, repeated: 0, changedRepeats: 0, wrong: 0 };
export const IN_ORDER = { ...EXACT, outOfOrder: 0, keysOutOfOrder: 0 };
export const NONE_LOST = { lost: 0, changedRepeats: 0, wrong: 0 };

const BATCH = 500;
/** How many of a trial's last workers a failure report describes. */
const REPORTED_WORKER_COUNT = 4;

/** One run of the fault suite: queues, a producer, workers, and the count at the end. */
export class Trial {
  random = seeded(SEED);
  workers = [];
  sent = 0;
  /** The messages that became `crash-loop` letters. */
  givenUp = [];
  #letters = [];
  #outputs = [];
  #feeding;
  #sinkOffset = 0;
  #collecting = Promise.resolve();

  /** `url` is for the suite's own client. Workers get `settings`, which may name another. */
  constructor(
    url,
    {
      prefix = `f${crypto.randomUUID().slice(0, 8)}`,
      type = 'quorum',
      sinkType = type,
      sourceArguments,
      sinkArguments,
      source,
      sink,
      packed,
      backlog = 3000,
      ...settings
    },
  ) {
    Object.assign(this, {
      prefix,
      type,
      sinkType,
      sourceArguments,
      sinkArguments,
      packed,
      backlog,
      in: `${prefix}.in`,
      out: `${prefix}.out`,
    });
    this.settings = {
      url,
      job: 'relay',
      ...settings,
      source: { queue: this.in, ...source },
      sink: { queue: this.out, pack: Boolean(packed), ...sink },
    };
    this.usePartitions(source?.partitions);
    this.others =
      settings.job === 'join'
        ? this.queues.map((it) => it.replace(this.in, `${this.in}-other`))
        : [];
    this.client = new Client(url);
    this.cwd = mkdtempSync(join(tmpdir(), 'rmq-stream-trial-'));
  }

  usePartitions(count) {
    this.settings.source.partitions = count;
    this.queues = count
      ? Array.from({ length: count }, (_, index) => `${this.in}.${index}`)
      : [this.in];
  }

  async prepare() {
    for (const queue of [...this.queues, ...this.others])
      await this.#declareQueue(queue, this.type, this.sourceArguments);
    await this.#declareQueue(this.out, this.sinkType, this.sinkArguments);
    return this;
  }

  spawn(more = {}) {
    const worker = new Worker({ ...this.settings, ...more }, this.cwd);
    this.workers.push(worker);
    return worker;
  }

  /**
   * Waits until the worker has made all of its queues, and the broker has had time to save its list of them.
   * After a kill before that, a quorum queue can come back empty, or never elect a leader.
   */
  async established(worker) {
    await worker.working();
    if (!this.settings.noneBad)
      await worker.until(() => this.client.depth(`${this.in}.dead-letter`), 'a dead letter');
    const savedAt = Date.now() + 1500;
    await until(() => Date.now() > savedAt, 'the broker to save its queue list');
  }

  /** A random moment, which is what a fault needs. It waits for no condition. */
  jitter(ms) {
    return sleep(this.random() * ms);
  }

  /** Sends the next `count` messages, again and again until the broker has confirmed them. */
  async send(count) {
    await this.sendAgain(this.sent, count);
    this.sent += count;
  }

  async sendAgain(from, count) {
    const { job, poison } = this.settings;
    const values = [
      ...numbersOf(from, from + count, this.type !== 'stream' && this.packed !== 'whole', poison),
    ].map((n) => valueOf(n, job, this.settings.noneBad));
    for (const [index, queue] of this.queues.entries()) {
      const own = values.filter(({ key }) => crc32(key) % this.queues.length === index);
      const messages = this.#encode(own);
      for (const to of [queue, this.others[index] ?? []].flat())
        await until(
          () => this.client.publish(to, messages).then(() => true),
          'the producer',
          120_000,
        );
    }
  }

  /** Keeps a backlog in the source until `finish`, as far as one batch every `pauseMs` can. */
  feed(pauseMs = 20) {
    this.#feeding = (async () => {
      for (await sleep(0); this.#feeding; await sleep(pauseMs)) {
        const waiting =
          this.type === 'stream'
            ? this.sent - (await this.#arrived().catch(() => -Infinity))
            : await this.#waiting().catch(() => Infinity);
        if (waiting * (this.packed ? 50 : 1) < this.backlog) await this.send(BATCH);
      }
    })();
    return this;
  }

  async stopFeeding() {
    const feeding = this.#feeding;
    this.#feeding = undefined;
    await trackWait('the producer to stop', feeding);
  }

  /** Moves what the sink holds into the tally. */
  collect() {
    const tally = (message) => {
      for (const { properties, body } of unpack(message))
        this.#outputs.push({ id: properties.messageId, text: String(body) });
    };
    if (this.sinkType !== 'stream')
      return this.#consumeAll(this.out, ({ content, properties }) =>
        tally({ body: content, properties }),
      );
    const broker = { url: this.client.url, streamPort: [this.settings.streamPort].flat().at(-1) };
    const next = (message) => ((this.#sinkOffset = message.offset + 1), tally(message));
    // A stream has no leader for a moment after its node has started.
    const read = () =>
      until(() => readAll(broker, this.out, next, this.#sinkOffset).then(() => true), 'the sink');
    return (this.#collecting = this.#collecting.then(read, read));
  }

  async #arrived() {
    if (this.sinkType !== 'stream') return this.client.depth(this.out);
    await this.collect();
    return this.#outputs.length + Math.floor(this.sent / 997);
  }

  /** The values that have been collected. */
  get values() {
    return this.#outputs.map(({ text }) => JSON.parse(text));
  }

  /** Moves what the dead-letter queue holds into the tally. */
  async collectLetters() {
    if (!(await this.client.inspect(`${this.in}.dead-letter`))) return;
    await this.#consumeAll(`${this.in}.dead-letter`, ({ content, properties: { headers } }) => {
      // The key of a timer is its message's number.
      const isTimer = headers['rmq-stream-dead-kind'] === 'firing';
      const text = isTimer ? `{"n":${deserialize(content).key}}` : String(content);
      this.#letters.push({ id: headers['rmq-stream-dead-id'], text });
      if (headers['rmq-stream-dead-reason'] === 'crash-loop') this.givenUp.push(JSON.parse(text).n);
    });
  }

  /**
   * Lets the live workers finish, stops them gracefully, and counts. With `mayGiveUp`, any message
   * may be a `crash-loop` letter in place of an output. A worker whose only reasons for a stall match
   * `allowedStall` counts as finished.
   */
  async finish({ mayGiveUp = false, allowedStall } = {}) {
    await this.stopFeeding();
    const { job, poison } = this.settings;
    const expect = () =>
      expectationsOf(this.sent, job, mayGiveUp ? this.givenUp : [poison], this.settings.noneBad);
    let expected = expect();
    if (job === 'windows') await this.#closeWindows();
    const live = this.workers.filter(({ alive }) => alive);

    // If something is lost this never holds, so it gives up when nothing has come for a while.
    const seen = new Set();
    const collectOutputs = async () => {
      for (
        let counted = 0, lastAt = Date.now();
        seen.size < expected.outputs.size && Date.now() - lastAt < 45_000;
        await sleep(20)
      ) {
        await this.collect();
        if (mayGiveUp) expected = await this.collectLetters().then(expect);
        if (this.#outputs.length > counted) lastAt = Date.now();
        while (counted < this.#outputs.length)
          seen.add(expected.nameOf(JSON.parse(this.#outputs[counted++].text)));
      }
    };
    await trackWait(
      () => `${expected.outputs.size} outputs in ${this.out}, of which ${seen.size} have arrived`,
      collectOutputs(),
    );
    for (const worker of live) {
      const isStalled = ({ state, reasons }) =>
        state === 'stalled' &&
        !(allowedStall && reasons.every((reason) => allowedStall.test(reason)));
      const settled = (status) =>
        status.inFlight === 0 &&
        !status.backlog &&
        status.state !== 'starting' &&
        !isStalled(status);
      await worker.until(async () => settled(await worker.status()), 'the source to empty');
    }
    await Promise.all(live.map((worker) => worker.stop()));
    await this.collect();

    const hasLetters = () =>
      this.collectLetters().then(() => this.#letters.length >= expected.letters.size);
    await until(hasLetters, `${expected.letters.size} dead letters`).catch(() => {});
    const verdict = check(expected.outputs, this.#outputs, expected.nameOf);
    // A crash while messages are set aside leaves copies. One of a dead message runs again, and dies a second time.
    const letters = mayGiveUp
      ? this.#letters.filter(({ id }) => !/^([2-9]|\d\d+)\./.test(id))
      : this.#letters;
    const ofLetters = check(expected.letters, letters, ({ n }) => n);
    for (const field of ['lost', 'repeated', 'wrong']) verdict[field] += ofLetters[field];
    if (LONG)
      process.stderr.write(
        `${globalThis.expect.getState().currentTestName}\n  seed ${SEED}, ${this.sent} messages: ${JSON.stringify(verdict)}\n`,
      );
    return verdict;
  }

  /** Returns the message counts and the state of the last workers. */
  async describeState() {
    const workers = this.workers.slice(-REPORTED_WORKER_COUNT);
    return [
      `Trial ${this.prefix} sent ${this.sent} messages, collected ${this.#outputs.length} outputs and started ${this.workers.length} workers.`,
      ...(await Promise.all(workers.map((worker) => worker.describeState()))),
    ].join('\n');
  }

  async close() {
    await Promise.all(this.workers.map((worker) => worker.kill()));
    await this.stopFeeding().catch(() => {});
    await this.client.remove(...this.queues, ...this.others, this.out).catch(() => {});
    await this.client.close();
    rmSync(this.cwd, { recursive: true, force: true });
  }

  #declareQueue(queue, type, queueArguments) {
    const declaration = this.client.declare(queue, type, queueArguments);
    return trackWait(`the declaration of ${queue}`, declaration);
  }

  #consumeAll(queue, onMessage) {
    return trackWait(`the messages of ${queue}`, this.client.each(queue, onMessage));
  }

  async #waiting() {
    let sum = 0;
    for (const queue of this.queues) sum += await this.client.depth(queue);
    return sum;
  }

  #encode(values) {
    const messages = values.map((value) => [value, { correlationId: `id-${value.n}` }]);
    if (!this.packed) return messages;
    // A sink adds this header to a record for which only the correlation ID is stated.
    const headers = { 'rmq-stream-generated-id': true };
    const records = messages.map(([value, properties]) => ({
      routingKey: '',
      body: Buffer.from(JSON.stringify(value)),
      properties: this.packed === 'whole' ? {} : { ...properties, headers },
    }));
    return Array.from({ length: Math.ceil(records.length / 50) }).flatMap((_, index) => {
      const slice = (all) => all.slice(index * 50, index * 50 + 50);
      const packs = [...pack(slice(records)).keys()].map(({ body, properties }) => [
        body,
        properties,
      ]);
      // A record with an ID of its own runs again if it has failed, as a single message does.
      const mayRepeat = this.packed === 'whole' || !slice(values).some(({ bad }) => bad);
      return index % 5 === 0 && mayRepeat ? [...packs, ...packs] : packs;
    });
  }

  /** One message far enough ahead to close every earlier window. Its own window stays open. */
  async #closeWindows() {
    const at = valueOf(this.sent).at + GRACE + WINDOW;
    for (const queue of this.queues)
      await this.client.publish(queue, [[{ n: 0, key: 'last', at }, { correlationId: 'last' }]]);
  }
}

/** Returns what the test is waiting for, and the state of its trials. */
export async function describeTrials(trials) {
  const waits = await describePendingWaits();
  const states = await Promise.all(trials.map((trial) => trial.describeState()));
  return [...waits, ...states].join('\n');
}

/**
 * Returns a function that makes trials, and closes them after each test. It adds `describeTrials` to
 * the errors of a failed test, since Jest's timeout error does not say what the test waited for.
 */
export function useTrials(urlOf) {
  const trials = [];
  // Jest runs these hooks in this order, and reports the error of each.
  afterEach(async () => {
    if (globalThis.hasTestFailed && trials.length > 0) {
      throw new Error(`State at the failure:\n${await describeTrials(trials)}`);
    }
  });
  afterEach(() => Promise.all(trials.splice(0).map((trial) => trial.close())));
  return (options = {}) => {
    trials.push(new Trial(urlOf(), options));
    return trials.at(-1).prepare();
  };
}

/** Kills workers one after another: most under load, and every fourth just after its start, in recovery. */
export async function killRepeatedly(trial, count, signal = 'SIGKILL') {
  for (let kills = 0; kills < count; kills++) {
    const worker = trial.spawn();
    const early = kills % 4 === 2;
    await (early ? worker.until(() => worker.started, 'the start') : worker.working());
    await trial.jitter(early ? 60 : 250);
    await (signal === 'SIGTERM' ? worker.stop() : worker.kill());
  }
  trial.spawn();
}
