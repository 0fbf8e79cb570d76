import type { Outcome, Receipt, Write } from '../checkpoint/outcome.js';
import { packEarly } from '../codecs/packs.js';
import type { AddressedOutput } from '../core/message.js';
import type { IdChange } from '../state/dedup.js';
import { PackClaim } from '../state/pack-marks.js';
import type { Sealed } from '../state/transaction.js';
import type { InputRecord } from './record.js';
import type { WorkItem } from './work-item.js';

/**
 * The end of an item, and of the records right behind it that gave only outputs. So a pack, or a
 * stretch of a stream, goes into its checkpoint as one.
 */
export class ItemOutcome implements Outcome {
  count = 1;
  published: number;
  readonly member: number;
  recordKey: string | undefined = undefined;

  /** `watermark` is where event time stood after the item. */
  constructor(
    readonly item: WorkItem,
    readonly kind: Outcome['kind'],
    readonly idChange: IdChange | undefined,
    readonly acknowledgementKey: string | undefined,
    public outputs: readonly AddressedOutput[],
    readonly sealed: Sealed | undefined,
    readonly writes: readonly Write[],
    readonly watermark: number,
    readonly receipt: Receipt | undefined,
  ) {
    this.member = item.record.member;
    this.published = outputs.length;
  }

  get sharesOutputs(): boolean {
    return this.item.sharesOutputs;
  }

  /** For running them again. */
  get records(): InputRecord[] {
    const { record } = this.item;
    return Array.from({ length: this.count }, (_, at) =>
      at === 0 ? record : record.batch!.at(record.index! + at),
    );
  }

  replaceOutputs(outputs: readonly AddressedOutput[]): void {
    this.outputs = outputs;
    this.published = outputs.length;
  }

  absorb(next: ItemOutcome): boolean {
    if (
      next.receipt !== this.receipt ||
      !this.isPlain ||
      !next.isPlain ||
      !this.isFollowedBy(next.item.record)
    )
      return false;
    const { idChange } = this;
    if (
      idChange instanceof PackClaim ? !idChange.absorb(next.idChange) : (idChange ?? next.idChange)
    )
      return false;
    if (this.count++ === 1) this.outputs = [...this.outputs];
    for (const output of next.outputs) (this.outputs as AddressedOutput[]).push(output);
    this.published += next.published;
    const { batch, index } = next.item.record;
    if (batch && index === batch.size - 1) this.outputs = packEarly(this.outputs);
    return true;
  }

  private get isPlain(): boolean {
    const { kind, item, sharesOutputs, recordKey } = this;
    return kind === 'done' && item.state === undefined && !sharesOutputs && recordKey === undefined;
  }

  private isFollowedBy({ batch, index, offset }: InputRecord): boolean {
    const { record } = this.item;
    if (batch !== record.batch) return false;
    return batch ? index === record.index! + this.count : offset === record.offset! + this.count;
  }
}
