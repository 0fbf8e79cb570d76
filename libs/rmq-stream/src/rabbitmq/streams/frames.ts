import { MIB } from '../../core/limits.js';
import { ByteWriter } from './bytes.js';

export const COMMAND = {
  declarePublisher: 0x01,
  publish: 0x02,
  confirm: 0x03,
  publishError: 0x04,
  deletePublisher: 0x06,
  subscribe: 0x07,
  deliver: 0x08,
  credit: 0x09,

  metadata: 0x0f,
  metadataUpdate: 0x10,
  peerProperties: 0x11,
  saslHandshake: 0x12,
  authenticate: 0x13,
  tune: 0x14,
  open: 0x15,
  close: 0x16,
  heartbeat: 0x17,
} as const;

/** Set in the key of a response. */
export const RESPONSE = 0x8000;

/** The broker sends a chunk in one frame, whatever size was agreed. */
const LARGEST_FRAME = 1024 * MIB;

/** Starts a frame, which `close` with the result ends. */
export function openFrame(out: ByteWriter, key: number, version = 1): number {
  const opened = out.open();
  out.u16(key).u16(version);
  return opened;
}

export function frameOf(key: number, fill?: (out: ByteWriter) => unknown): Buffer {
  const out = new ByteWriter();
  const opened = openFrame(out, key);
  fill?.(out);
  out.close(opened);
  return out.written;
}

/** Cuts what a socket gives into frames, without their sizes. */
export class FrameSplitter {
  private parts: Buffer[] = [];
  private length = 0;
  private wanted = 4;

  *split(data: Buffer): Generator<Buffer> {
    this.parts.push(data);
    if ((this.length += data.length) < this.wanted) return;
    let rest = this.parts.length === 1 ? data : Buffer.concat(this.parts, this.length);
    for (;;) {
      this.wanted = 4 + (rest.length < 4 ? 0 : rest.readUInt32BE());
      if (this.wanted > LARGEST_FRAME) throw new Error('it does not speak the stream protocol');
      if (rest.length < this.wanted) break;
      yield rest.subarray(4, this.wanted);
      rest = rest.subarray(this.wanted);
    }
    [this.parts, this.length] = [rest.length > 0 ? [rest] : [], rest.length];
  }
}
