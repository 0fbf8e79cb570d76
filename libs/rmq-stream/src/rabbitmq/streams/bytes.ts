/** Reads big-endian fields in turn. It throws rather than read past its end. */
export class ByteReader {
  constructor(
    readonly bytes: Buffer,
    public at = 0,
    readonly end = bytes.length,
  ) {}

  /** Passes over `count` bytes, and gives the position of the first. */
  skip(count: number): number {
    const { at } = this;
    if (count > this.end - at) throw new RangeError('it ends in the middle of a field');
    this.at = at + count;
    return at;
  }

  u8(): number {
    return this.bytes[this.skip(1)]!;
  }

  u16(): number {
    return (this.u8() << 8) | this.u8();
  }

  u32(): number {
    const { bytes } = this;
    const at = this.skip(4);
    return (
      ((bytes[at]! << 24) | (bytes[at + 1]! << 16) | (bytes[at + 2]! << 8) | bytes[at + 3]!) >>> 0
    );
  }

  u64(): number {
    return this.u32() * 2 ** 32 + this.u32();
  }

  slice(count: number): Buffer {
    return this.bytes.subarray(this.skip(count), this.at);
  }

  /** A string of the stream protocol. */
  string(): string {
    const length = this.u16();
    return length === 0xffff ? '' : this.slice(length).toString();
  }

  /** An array of the stream protocol. */
  list<T>(item: () => T): T[] {
    const items: T[] = [];
    for (let left = this.u32(); left > 0; left--) items.push(item());
    return items;
  }
}

/** Writes big-endian fields in turn, into a buffer that grows. */
export class ByteWriter {
  at = 0;
  private bytes: Buffer;

  constructor(capacity = 256) {
    this.bytes = Buffer.allocUnsafe(capacity);
  }

  get written(): Buffer {
    return this.bytes.subarray(0, this.at);
  }

  u8(value: number): this {
    this.reserve(1)[this.at++] = value;
    return this;
  }

  u16(value: number): this {
    return this.u8(value >>> 8).u8(value);
  }

  u32(value: number): this {
    this.reserve(4);
    this.patch(this.at, value);
    this.at += 4;
    return this;
  }

  u64(value: number): this {
    return this.u32(Math.floor(value / 2 ** 32)).u32(value >>> 0);
  }

  raw(bytes: Uint8Array): this {
    this.reserve(bytes.length).set(bytes, this.at);
    this.at += bytes.length;
    return this;
  }

  /** UTF-8, with no length. */
  text(text: string): this {
    const bytes = this.reserve(3 * text.length);
    this.at += bytes.write(text, this.at);
    return this;
  }

  /** A string of the stream protocol. */
  string(text: string): this {
    return this.u16(Buffer.byteLength(text)).text(text);
  }

  /** Leaves room for a size, which `close` fills in once what it measures has been written. */
  open(): number {
    return this.u32(0).at;
  }

  close(opened: number): void {
    this.patch(opened - 4, this.at - opened);
  }

  patch(at: number, value: number): void {
    const { bytes } = this;
    bytes[at] = value >>> 24;
    bytes[at + 1] = value >>> 16;
    bytes[at + 2] = value >>> 8;
    bytes[at + 3] = value;
  }

  private reserve(count: number): Buffer {
    if (this.at + count > this.bytes.length) {
      const larger = Buffer.allocUnsafe(2 * (this.at + count));
      larger.set(this.written);
      this.bytes = larger;
    }
    return this.bytes;
  }
}
