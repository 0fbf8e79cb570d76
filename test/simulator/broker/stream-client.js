// The stream protocol, as the library's interface `StreamProtocol` describes it.
import { unavailable } from '../library.js';
import { ClientResource, ConfirmingPublisher, toMessage } from './client-channels.js';
import { Connector } from './connection.js';

function toChunk({ firstOffset, endOffset, messages }) {
  const streamMessages = messages.map(({ exchange, routingKey, body, properties }, index) => ({
    offset: firstOffset + index,
    body,
    properties,
    envelope: { exchange, routingKey, redelivered: false },
  }));
  return {
    bytes: messages.reduce((sum, { body }) => sum + body.length, 48),
    firstOffset,
    endOffset,
    count: messages.length,
    messages: streamMessages.values(),
  };
}

/** Registers `reader` with `stream` until `connection` closes. Deleting the stream closes the connection. */
function attachReader(connection, stream, read) {
  const reader = { read, notifyCancelled: () => connection.closeOnServer() };
  stream.readers.add(reader);
  connection.serverResources.add({ close: () => stream.readers.delete(reader) });
}

class Subscription extends ClientResource {
  #creditCount = 1;
  #read;

  async open(streamName, start, onChunk) {
    const { connection } = this;
    await connection.request('consume', () => {
      const stream = connection.server.getQueue(streamName);
      let nextOffset = stream.resolveOffset(start);
      this.#read = () => {
        while (this.#creditCount > 0 && stream.findChunk(nextOffset)) {
          const chunk = stream.findChunk(nextOffset);
          nextOffset = chunk.endOffset;
          this.#creditCount--;
          connection.toClient.send(() => onChunk(toChunk(chunk)));
        }
      };
      attachReader(connection, stream, this.#read);
      connection.server.loop.schedule(0, this.#read);
    });
  }

  credit(chunkCount) {
    this.connection.send('ack', () => {
      this.#creditCount += chunkCount;
      this.#read();
    });
  }

  ping() {
    return this.connection.request('ping', () => undefined);
  }

  async close() {
    this.connection.closeOnClient(unavailable('The subscription was closed'));
  }
}

class StreamPublisher extends ConfirmingPublisher {
  #stream;

  async open(streamName) {
    const { connection } = this;
    await connection.request('open', () => {
      this.#stream = connection.server.getQueue(streamName);
      attachReader(connection, this.#stream, () => {});
    });
  }

  publish(outputs, numbering) {
    return this.sendOutputs(outputs, (output, index) => {
      const message = toMessage('', output);
      if (numbering) {
        this.#stream.enqueueOnce(message, numbering.publisher, numbering.numbers[index]);
      } else {
        this.#stream.enqueue(message);
      }
      return 'confirmed';
    });
  }

  async close() {
    this.connection.closeOnClient(unavailable('The publisher was closed'));
  }
}

export class StreamClient {
  #connectors = [];

  constructor(server, process, connectionOptions) {
    this.server = server;
    this.process = process;
    this.connectionOptions = { ...connectionOptions, blockingAlarms: ['disk'] };
  }

  subscribe(stream, start, onChunk) {
    return this.#open(Subscription, stream, start, onChunk);
  }

  openPublisher(stream) {
    return this.#open(StreamPublisher, stream);
  }

  close(reason) {
    this.#connectors.forEach((connector) => connector.close(reason));
  }

  /** Each subscription and publisher has a connection of its own. */
  async #open(ResourceClass, ...args) {
    const connector = new Connector(this.server, this.process, this.connectionOptions);
    this.#connectors.push(connector);
    const resource = new ResourceClass(await connector.getConnection());
    try {
      await resource.open(...args);
      return resource;
    } catch (error) {
      connector.close(error);
      throw error;
    }
  }
}
