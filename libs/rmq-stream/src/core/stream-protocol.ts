import type { Refusal } from './broker.js';
import type { IncomingMessage, Output } from './message.js';

/** Where a reader starts. The broker begins with the whole chunk that holds an offset or a time. */
export type StreamStart = 'first' | 'last' | 'next' | number | Date;

export interface StreamMessage extends IncomingMessage {
  readonly offset: number;
  /** Set if the entry could not be read. Its raw bytes are then the body. */
  readonly problem?: string;
}

/** Messages that the broker wrote together, and sends together. Their checksum has been verified. */
export interface Chunk {
  readonly bytes: number;
  readonly firstOffset: number;
  /** The first offset of the next chunk. */
  readonly endOffset: number;
  /** The number of messages. It is 0 for a tracking chunk, in which the broker stores publishing IDs and consumers' offsets. */
  readonly count: number;
  /** Decodes each when it is asked for. */
  readonly messages: Iterator<StreamMessage, void>;
}

export interface StreamSubscription {
  readonly lost: AbortSignal;
  /** Allows that many more chunks. At first it allows one. */
  credit(chunks: number): void;
  /** Resolves once the broker has sent all that the credit so far allows. */
  ping(): Promise<void>;
  close(): Promise<void>;
}

/** The broker drops an output unless its number is above all that it has from the publisher of this name. */
export interface Numbering {
  readonly publisher: string;
  readonly numbers: readonly number[];
}

export interface StreamPublisher {
  readonly lost: AbortSignal;
  /** The broker's reason, while an alarm blocks this publisher. */
  readonly blocked: string | undefined;
  /** Outputs go out in call order. Resolves with those that the broker did not confirm, and never rejects. */
  publish(outputs: readonly Output[], numbering?: Numbering): Promise<Refusal[]>;
  close(): Promise<void>;
}

/** RabbitMQ's stream protocol. Each subscription and publisher has a connection of its own, to the stream's leader. */
export interface StreamProtocol {
  /** `onChunk` also gets tracking chunks, so consecutive chunks have consecutive offsets unless retention deleted some. */
  subscribe(
    stream: string,
    from: StreamStart,
    onChunk: (chunk: Chunk) => void,
  ): Promise<StreamSubscription>;
  openPublisher(stream: string): Promise<StreamPublisher>;
}
