// The client's end of channels, as the library's interfaces `ConsumerChannel` and `PublisherChannel` describe it.
import { asDelivered, unavailable } from '../library.js';
import { ServerChannel } from './server-channel.js';
import { createNotFoundError } from './server.js';

const CLOSE_TIMEOUT_MS = 1000;
/** A larger call, as for the padding of a pending-count check, puts several outputs in each frame. */
const MAX_FRAMES_PER_CALL = 64;
const REFUSAL_REASONS = {
  unroutable: 'no queue matches the routing key',
  full: 'the broker refuses messages; the queue is full or its node is down',
};

/** Returns `output` as a queue holds it. */
export function toMessage(exchange, { routingKey, body, properties }) {
  const headers = asDelivered(properties.headers ?? {});
  return { exchange, routingKey, body, properties: { ...properties, headers } };
}

/** Something on a connection that has a signal `lost`. */
export class ClientResource {
  #loss = new AbortController();
  lost = this.#loss.signal;

  constructor(connection) {
    this.connection = connection;
    connection.clientResources.add(this);
    if (connection.lossReason) {
      this.#loss.abort(connection.lossReason);
    }
  }

  lose(reason) {
    this.connection.clientResources.delete(this);
    this.#loss.abort(reason);
  }
}

export class ConsumerChannel extends ClientResource {
  #isClosed = false;
  #serverChannel;

  async open() {
    await this.connection.request('open', () => {
      this.#serverChannel = new ServerChannel(this.connection, (reason) => this.lose(reason));
    });
    return this;
  }

  async consume(queue, prefetch, onDelivery, args) {
    await this.ping();
    const receive = (delivery) => this.#isClosed || onDelivery(delivery);
    await this.#request('consume', () =>
      this.#serverChannel.consume(queue, prefetch, receive, args),
    );
  }

  get(queue) {
    return this.#request('get', () => this.#serverChannel.get(queue));
  }

  cancel() {
    return this.#request('cancel', () => this.#serverChannel.cancel());
  }

  ping() {
    return this.#request('ping', () => undefined);
  }

  ack(delivery, isCumulative) {
    this.#settle(delivery, isCumulative, 'ack');
  }

  reject(delivery, isCumulative) {
    this.#settle(delivery, isCumulative, 'reject');
  }

  requeue(delivery) {
    this.#settle(delivery, false, 'requeue');
  }

  async close() {
    this.lose(unavailable('The channel was closed'));
    if (!this.#isClosed) {
      this.#isClosed = true;
      const closeOnServer = () => this.#serverChannel.close();
      await this.connection.request('close', closeOnServer, CLOSE_TIMEOUT_MS).catch(() => {});
    }
  }

  #settle({ fields: { deliveryTag } }, isCumulative, outcome) {
    if (!this.lost.aborted) {
      this.connection.send(outcome, () =>
        this.#serverChannel.settle(deliveryTag, isCumulative, outcome),
      );
    }
  }

  #request(operation, method) {
    if (this.#isClosed) {
      return Promise.reject(this.lost.reason);
    }
    return this.connection.request(operation, () => this.#serverChannel.execute(method));
  }
}

/** Sends outputs, and resolves each call once all of its outputs are confirmed or the resource is lost. */
export class ConfirmingPublisher extends ClientResource {
  #pendingCalls = new Set();

  get blocked() {
    return this.connection.blockedReason;
  }

  /** `store` runs on the broker for each output and its index. It returns 'confirmed', 'unroutable', 'full' or `undefined`. */
  sendOutputs(outputs, store) {
    return new Promise((resolve) => {
      const call = { outputs, results: [], resolve };
      this.#pendingCalls.add(call);
      if (this.lost.aborted || outputs.length === 0) {
        this.#finish(call);
        return;
      }
      const { connection } = this;
      const frameSize = Math.ceil(outputs.length / MAX_FRAMES_PER_CALL);
      for (let start = 0; start < outputs.length; start += frameSize) {
        connection.send('publish', () => {
          const results = outputs
            .slice(start, start + frameSize)
            .map((output, index) => store(output, start + index));
          if (!results.includes(undefined)) {
            connection.toClient.send(() => this.#confirm(call, results));
          }
          connection.blockIfAlarmed();
        });
      }
    });
  }

  lose(reason) {
    super.lose(reason);
    this.#pendingCalls.forEach((call) => this.#finish(call));
  }

  #confirm(call, results) {
    if (this.#pendingCalls.has(call) && call.results.push(...results) === call.outputs.length) {
      this.#finish(call);
    }
  }

  #finish(call) {
    this.#pendingCalls.delete(call);
    const refusals = [];
    call.outputs.forEach((output, index) => {
      const kind = call.results[index] ?? 'interrupted';
      if (kind !== 'confirmed') {
        refusals.push({ output, kind, reason: REFUSAL_REASONS[kind] ?? this.lost.reason.message });
      }
    });
    call.resolve(refusals);
  }
}

export class PublisherChannel extends ConfirmingPublisher {
  #isOpenOnServer = true;

  publish(exchange, outputs) {
    const { server, toClient } = this.connection;
    let message;
    return this.sendOutputs(outputs, (output, index) => {
      if (this.#isOpenOnServer && exchange !== '' && !server.exchanges.has(exchange)) {
        this.#isOpenOnServer = false;
        toClient.send(() => this.lose(createNotFoundError('exchange', exchange)));
      }
      if (output !== outputs[index - 1]) {
        message = toMessage(exchange, output);
      }
      return this.#isOpenOnServer ? server.publish(message, this) : undefined;
    });
  }

  async close() {
    if (!this.lost.aborted) {
      this.lose(unavailable('The channel was closed'));
      await this.connection.request('close', () => undefined, CLOSE_TIMEOUT_MS).catch(() => {});
    }
  }
}
