// Nest's own transport, tuned, acknowledging by hand once the output is confirmed.
import { Controller } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { ClientProxyFactory, Ctx, EventPattern, Payload, Transport } from '@nestjs/microservices';
import { lastValueFrom } from 'rxjs';
import { APP_OPTIONS, classWith, moduleWith } from './nest-app.js';

export async function start({ url, hops: [[from, to]] }, job) {
  const transport = (queue, more) => ({
    transport: Transport.RMQ,
    options: {
      urls: [url],
      queue,
      noAssert: true,
      socketOptions: { connectionOptions: { noDelay: true } },
      ...more,
    },
  });
  const client = ClientProxyFactory.create(
    transport(to, { persistent: true, serializer: { serialize: ({ data }) => data } }),
  );
  await client.connect();
  async function handle(value, context) {
    await lastValueFrom(client.emit('event', job.change(value)));
    context.getChannelRef().ack(context.getMessage());
  }
  const params = [Payload(), Ctx()].map(
    (decorate, index) => (target, name) => decorate(target, name, index),
  );
  const Stage = classWith(handle, EventPattern('event'), ...params);
  Controller()(Stage);
  // The backlog is bare JSON, as for every contender.
  const deserializer = { deserialize: (data) => ({ pattern: 'event', data }) };
  const options = {
    ...transport(from, { noAck: false, prefetchCount: 1000, deserializer }),
    ...APP_OPTIONS,
  };
  await (
    await NestFactory.createMicroservice(moduleWith({ controllers: [Stage] }), options)
  ).listen();
}
