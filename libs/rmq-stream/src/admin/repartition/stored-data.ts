// Shares the stored data of the old partitions out among new stores, which go by other names until they are complete.
import { randomUUID } from 'node:crypto';
import { type Formerly, KEYED_SECTIONS, keyIn, KEYS, type Meta } from '../../checkpoint/keys.js';
import { names } from '../../core/names.js';
import { deserialize, serialize } from '../../core/serial.js';
import type { CheckpointStore, Entry, Lease } from '../../core/store.js';
import type { Description } from '../../processing/description.js';
import { decodeWaiting, encodeWaiting } from '../../processing/waiting-message.js';
import { formerRecord, mergeFormerRecords, readdressed } from '../../state/former-ids.js';
import { entriesIn, idsIn, type OnProgress, withLease, write } from '../store-access.js';
import { type Layout, MESSAGES_PER_ROUND } from './layout.js';

/** The old stores that exist, by partition. */
export type OldStores = ReadonlyMap<number | undefined, Lease>;

export async function readValue<T>(lease: Lease, key: string): Promise<T | undefined> {
  const [bytes] = await lease.read([key]);
  return bytes && deserialize<T>(bytes);
}

/** Builds one new partition's store from nothing. */
class Builder {
  private readonly clock: number;

  constructor(
    private readonly old: OldStores,
    private readonly from: Layout,
    private readonly to: Layout,
    private readonly index: number,
    private readonly target: Lease,
  ) {
    this.clock = Math.max(0, ...[...old.values()].map(({ clock }) => clock));
  }

  async build(onPage: () => void): Promise<void> {
    for (const [partition, lease] of this.old) {
      if (!this.from.leadsTo(partition, this.to, this.index)) continue;
      for await (const page of idsIn(lease)) await this.copyIds(page, partition).then(onPage);
      for (const section of KEYED_SECTIONS) {
        for await (const page of entriesIn(lease, section)) {
          const own = page.filter(([entry]) => this.to.indexOf(keyIn(entry)) === this.index);
          await write(
            this.target,
            section === 'waiting' ? own.map((it) => this.rescoped(it, partition)) : own,
            [],
            this.clock,
          );
          onPage();
        }
      }
    }
    const values = await this.settings();
    await write(
      this.target,
      values.map(([key, value]) => [key, value === undefined ? undefined : serialize(value)]),
      [],
      this.clock,
    );
  }

  /** An ID does not tell its key, so it goes to every partition that its key may have gone to. */
  private async copyIds(
    page: readonly (readonly [string, string])[],
    partition: number | undefined,
  ): Promise<void> {
    const { from, to } = this;
    const parts = from.sources.map(
      (source) => [from.part(source, partition), to.part(source, this.index)] as const,
    );
    const records = new Map<string, string>();
    for (const [key, value] of page) {
      const [oldPart, newPart] = parts.find(([part]) => key.startsWith(part)) ?? ['', ''];
      const record = formerRecord(key.slice(oldPart.length), value, partition);
      if (record)
        records.set(
          newPart + record[0],
          mergeFormerRecords(records.get(newPart + record[0]), record[1]),
        );
    }
    const known = await this.target.readIds([...records.keys()]);
    const ids = [...records].map(([key, value], at) => ({
      key,
      value: mergeFormerRecords(known[at], value),
      previous: known[at],
    }));
    await write(this.target, [], ids, this.clock);
  }

  /** A waiting message names the queue that it came from, which tells its handler. */
  private rescoped([entry, bytes]: Entry, partition: number | undefined): Entry {
    const waiting = decodeWaiting(bytes);
    const source = this.from.sources.find(
      (it) => this.from.queue(it, partition) === waiting.wait.scope,
    );
    if (!source) return [entry, bytes];
    const scope = this.to.queue(source, this.index);
    const message = readdressed(waiting.message, waiting.wait.scope!, scope);
    return [entry, encodeWaiting({ ...waiting, message, wait: { ...waiting.wait, scope } })];
  }

  private async settings(): Promise<[key: string, value: unknown][]> {
    const { from, to, index } = this;
    const all = async <T>(
      key: (partition: number | undefined) => string,
    ): Promise<[T, number | undefined][]> => {
      const found = await Promise.all(
        [...this.old].map(async ([partition, lease]) => [
          await readValue<T>(lease, key(partition)),
          partition,
        ]),
      );
      return found.filter(([value]) => value !== undefined) as [T, number | undefined][];
    };
    // The highest, so that no window which has closed can open again.
    const highest = async (
      key: (partition: number | undefined) => string,
    ): Promise<number | undefined> =>
      (await all<number>(key)).map(([value]) => value).sort((a, b) => b - a)[0];

    const [description, described] = (await all<Description>(() => KEYS.description))[0] ?? [];
    const ids = from.sources
      .map((it) => [to.part(it, index), description?.ids[from.part(it, described)]])
      .filter(([, id]) => id);
    const earlier = await all<Formerly>(() => KEYS.formerly);
    const gone = (source: string): string[] => {
      const scopes = [
        ...earlier.flatMap(([{ scopes }]) => scopes[source] ?? []),
        ...from.indexes.map((it) => from.queue(source, it)),
      ];
      return index === 0 ? [...new Set(scopes)].filter((it) => !to.queues.includes(it)) : [];
    };
    const commits =
      Math.max(0, ...(await all<Meta>(() => KEYS.meta)).map(([meta]) => meta.commits)) + 1;
    const values: [string, unknown][] = [
      [
        KEYS.description,
        description && { ...description, ids: Object.fromEntries(ids) as Description['ids'] },
      ],
      [KEYS.watermark, await highest(() => KEYS.watermark)],
      [
        KEYS.formerly,
        {
          clock: this.clock,
          scopes: Object.fromEntries(from.sources.map((it) => [it, gone(it)])),
        } satisfies Formerly,
      ],
      [KEYS.meta, { id: randomUUID(), commits, sequence: 0 } satisfies Meta],
    ];
    // The move requeues its last round, which the first consumer must take at once to keep its order.
    for (const source of from.sources) {
      values.push([KEYS.prefetch(to.part(source, index)), MESSAGES_PER_ROUND]);
    }
    for (const source of from.stateName ? from.sources : []) {
      const part = to.part(source, index);
      values.push(
        [KEYS.movedIn(part), true],
        [KEYS.watermarkOf(part), await highest((it) => KEYS.watermarkOf(from.part(source, it)))],
      );
    }
    return values;
  }
}

export async function buildStores(
  store: CheckpointStore,
  old: OldStores,
  from: Layout,
  to: Layout,
  onProgress: OnProgress,
): Promise<void> {
  for (const [index, home] of to.homes.entries()) {
    const name = names.repartitioned(home);
    await clear(store, name);
    const onPage = (): void => onProgress(index, to.homes.length, 'stores built');
    await withLease(store, name, 0, (target) =>
      new Builder(old, from, to, index, target).build(onPage),
    );
  }
  onProgress(to.homes.length, to.homes.length, 'stores built');
}

/** A lease of an interrupted run lasts for seconds after it. */
export const LEASE_PATIENCE = 15_000;

export async function clear(store: CheckpointStore, name: string): Promise<void> {
  const lanes = await store.lanes(name);
  for (const lane of lanes)
    await withLease(store, name, lane, () => Promise.resolve(), LEASE_PATIENCE);
  if (lanes.length > 0) await store.erase(name);
}
