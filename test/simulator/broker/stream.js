/** A stream queue: a log of chunks, which readers do not remove. */
export class Stream {
  type = 'stream';
  durable = true;
  isDeleted = false;
  /** Each has a `firstOffset`, an `endOffset`, a `timeMs` and `messages`. A tracking chunk has no messages. */
  chunks = [];
  endOffset = 0;
  /** Readers over either protocol. Each has the methods `read` and `notifyCancelled`. */
  readers = new Set();
  consumers = [];
  /** By publisher name: the highest publishing ID that is stored. */
  #publishingIds = new Map();
  #openChunk;

  constructor(server, name, declaration) {
    this.server = server;
    this.name = name;
    this.arguments = declaration.arguments;
  }

  get readyCount() {
    return this.endOffset - (this.chunks[0]?.firstOffset ?? this.endOffset);
  }

  listMessages() {
    return this.chunks.flatMap(({ messages }) => messages);
  }

  /** The messages of one event share a chunk, which readers see once it is committed. */
  enqueue(message) {
    const { loop } = this.server;
    if (!this.#openChunk) {
      this.#openChunk = [];
      loop.schedule(0, () => {
        this.#appendChunk(this.#openChunk, this.#openChunk.length);
        this.#openChunk = undefined;
      });
    }
    this.#openChunk.push(message);
    this.server.observer.onEnqueue(this, message);
    return true;
  }

  /** Drops the message unless `publishingId` is higher than every earlier one of `publisherName`. */
  enqueueOnce(message, publisherName, publishingId) {
    if (publishingId > (this.#publishingIds.get(publisherName) ?? -1)) {
      this.#publishingIds.set(publisherName, publishingId);
      this.enqueue(message);
    }
  }

  /** Once the stream has a named publisher, each segment starts with a tracking chunk, which takes an offset. */
  startSegment() {
    if (this.#publishingIds.size > 0) {
      this.#appendChunk([], 1);
    }
  }

  /** Applies retention. */
  deleteChunks(count) {
    this.chunks.splice(0, count);
  }

  /** Returns the offset for 'first', 'last', 'next', a number, or a `Date`. */
  resolveOffset(start) {
    if (typeof start === 'number') {
      return Math.min(start, this.endOffset);
    }
    if (start === 'next') {
      return this.endOffset;
    }
    const chunk =
      start === 'last'
        ? this.chunks.findLast(({ messages }) => messages.length > 0)
        : this.chunks.find(({ timeMs }) => start === 'first' || timeMs >= start.getTime());
    return chunk?.firstOffset ?? this.endOffset;
  }

  /** Returns the chunk that has `offset`, or the oldest one if retention has deleted that. */
  findChunk(offset) {
    return this.chunks.find(({ endOffset }) => endOffset > offset);
  }

  applyPolicies() {}

  markUsed() {}

  restart() {}

  delete() {
    this.isDeleted = true;
    [...this.readers].forEach((reader) => reader.notifyCancelled());
  }

  #appendChunk(messages, offsetCount) {
    const firstOffset = this.endOffset;
    this.endOffset += offsetCount;
    this.chunks.push({ firstOffset, endOffset: this.endOffset, timeMs: Date.now(), messages });
    this.readers.forEach((reader) => reader.read());
  }
}
