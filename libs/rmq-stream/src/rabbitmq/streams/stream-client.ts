import { hasCode, RmqStreamError, unavailable } from '../../core/errors.js';
import type {
  Chunk,
  StreamProtocol,
  StreamPublisher,
  StreamStart,
  StreamSubscription,
} from '../../core/stream-protocol.js';
import { describe, quote } from '../../core/text.js';
import { ignore, stopped } from '../../core/waiting.js';
import { type Login, VhostRefused } from '../endpoints.js';
import { AlarmMonitor } from './alarm-monitor.js';
import type { ByteWriter } from './bytes.js';
import { readChunk } from './chunks.js';
import { type Address, checkAnswer, StreamConnection } from './connection.js';
import { COMMAND, frameOf } from './frames.js';
import { declarePublisher, RabbitStreamPublisher } from './publisher.js';

/** Behind a load balancer, each new connection may reach another node. */
const REDIALS = 10;
const NAMED_STARTS = { first: 1, last: 2, next: 3 };

function writeStart(out: ByteWriter, from: StreamStart): ByteWriter {
  if (typeof from === 'string') return out.u16(NAMED_STARTS[from]);
  return out.u16(typeof from === 'number' ? 4 : 5).u64(Math.max(0, Number(from)));
}

/** Finds a stream's leader, and opens subscriptions and publishers there. */
export class StreamClient implements StreamProtocol {
  private readonly closing = new AbortController();
  private next = 0;

  constructor(private readonly logins: readonly (Login & Address)[]) {}

  async subscribe(
    stream: string,
    from: StreamStart,
    onChunk: (chunk: Chunk) => void,
  ): Promise<StreamSubscription> {
    const connection = await this.connectToLeader(stream);
    connection.on(COMMAND.deliver, (frame) => {
      frame.skip(1);
      onChunk(readChunk(frame, stream));
    });
    try {
      await connection.require(`read ${quote(stream)}`, COMMAND.subscribe, (out) =>
        writeStart(out.u8(0).string(stream), from)
          .u16(1)
          .u32(1)
          .string('chunk_selector')
          .string('all'),
      );
    } catch (error) {
      await connection.close();
      throw error;
    }
    return {
      lost: connection.lost,
      credit: (chunks) => connection.write(frameOf(COMMAND.credit, (out) => out.u8(0).u16(chunks))),
      // Any request will do, since the process that answers it also sends the chunks.
      ping: async () => void (await connection.ask(COMMAND.metadata, (out) => out.u32(0))),
      close: () => connection.close(),
    };
  }

  async openPublisher(stream: string): Promise<StreamPublisher> {
    const alarmMonitor = new AlarmMonitor(() => this.hasDiskAlarm(stream));
    return new RabbitStreamPublisher(await this.connectToLeader(stream), stream, alarmMonitor);
  }

  close(): void {
    this.closing.abort(stopped());
  }

  /** An alarm on one node applies to the whole cluster, so any node can answer. */
  private async hasDiskAlarm(stream: string): Promise<boolean> {
    const { connection } = await this.connectToAny();
    try {
      await declarePublisher(connection, stream, '');
      return false;
    } catch (error) {
      return hasCode(error, 'BROKER_BLOCKED');
    } finally {
      await connection.close();
    }
  }

  /** The name that a node gives itself is often unknown outside its cluster. Then it is sought among the given hosts. */
  private async connectToLeader(stream: string): Promise<StreamConnection> {
    let { connection, login } = await this.connectToAny();
    try {
      const leader = await leaderOf(connection, stream);
      const isLeader = (): boolean => connection.advertised === `${leader.host}:${leader.port}`;
      if (isLeader()) return connection;
      const direct = await StreamConnection.open(leader, login, this.closing.signal).catch(ignore);
      if (direct) {
        await connection.close();
        connection = direct;
      }
      // Another node still serves: it passes publishes on, and has a copy to read if it is a member.
      for (let tries = 0; tries < REDIALS && !isLeader(); tries++) {
        await connection.close();
        ({ connection, login } = await this.connectToAny());
      }
      return connection;
    } catch (error) {
      await connection.close();
      throw error;
    }
  }

  private async connectToAny(): Promise<{ connection: StreamConnection; login: Login }> {
    const failures: string[] = [];
    let refusalCount = 0;
    for (let left = this.logins.length, at = this.next++; left > 0; left--) {
      const login = this.logins[at++ % this.logins.length]!;
      try {
        return {
          connection: await StreamConnection.open(login, login, this.closing.signal),
          login,
        };
      } catch (error) {
        if (hasCode(error, 'ACCESS_REFUSED', 'STOPPED', 'INVALID_OPTIONS')) throw error;
        if (error instanceof VhostRefused) refusalCount++;
        failures.push(describe(error));
      }
    }
    if (refusalCount === failures.length) {
      throw new RmqStreamError('ACCESS_REFUSED', failures.sort().join('. '));
    }
    throw unavailable(
      `${failures.sort().join('. ')}. Check "streamPort", and that the plugin rabbitmq_stream is enabled`,
    );
  }
}

async function leaderOf(connection: StreamConnection, stream: string): Promise<Address> {
  const answer = await connection.ask(COMMAND.metadata, (out) => out.u32(1).string(stream));
  const nodes = new Map(
    answer.list(() => [answer.u16(), { host: answer.string(), port: answer.u32() }]),
  );
  answer.skip(4);
  answer.string();
  checkAnswer(answer.u16(), `find ${quote(stream)}`);
  const leader = nodes.get(answer.u16());
  if (leader) return leader;
  throw new RmqStreamError(
    'BROKER_UNAVAILABLE',
    `The stream ${quote(stream)} has no leader at the moment`,
  );
}
