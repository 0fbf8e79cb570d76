import { names, partOf } from '../../core/names.js';
import { partitionOf } from '../../output/route.js';

/** The queues and stores of some sources that share a state, or of one source, under one count of partitions. */
export class Layout {
  /** A source without partitions has the one index `undefined`. */
  readonly indexes: readonly (number | undefined)[];

  constructor(
    readonly sources: readonly string[],
    readonly stateName: string | undefined,
    readonly count: number | undefined,
  ) {
    this.indexes =
      count === undefined ? [undefined] : Array.from({ length: count }, (_, index) => index);
  }

  get queues(): string[] {
    return this.sources.flatMap((source) => this.indexes.map((index) => this.queue(source, index)));
  }

  get homes(): string[] {
    return this.indexes.map((index) => this.home(index));
  }

  queue(source: string, index: number | undefined): string {
    return index === undefined ? source : names.partition(source, index);
  }

  home(index: number | undefined): string {
    return this.stateName
      ? names.state(this.stateName, index)
      : this.queue(this.sources[0]!, index);
  }

  part(source: string, index: number | undefined): string {
    return partOf(this.queue(source, index), this.stateName);
  }

  indexOf(key: string): number | undefined {
    return this.count && partitionOf(key, this.count);
  }

  /** Whether any key can go from that partition of this layout to that one of the other. */
  leadsTo(index: number | undefined, other: Layout, otherIndex: number): boolean {
    let [divisor, rest] = [this.count ?? 1, other.count!];
    while (rest > 0) [divisor, rest] = [rest, divisor % rest];
    return (index ?? 0) % divisor === otherIndex % divisor;
  }
}

/** The same in every round, since a quorum queue keeps the order of what it gets back only if all of that is taken again at once. */
export const MESSAGES_PER_ROUND = 200;
