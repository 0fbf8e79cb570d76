import { translate } from '../../libs/rmq-stream/src/rabbitmq/channel.js';

const QUEUE = "queue 'orders' in vhost '/'";

// The broker sends all of these with the reply code 404. Only a cluster that is failing sends the last five.
test.each([
  [`no ${QUEUE}`, 'NOT_FOUND'],
  ["no exchange 'events' in vhost '/'", 'NOT_FOUND'],
  [`home node 'rabbit@a' of durable ${QUEUE} is down or inaccessible`, 'BROKER_UNAVAILABLE'],
  [`${QUEUE} process is stopped by supervisor`, 'BROKER_UNAVAILABLE'],
  [`queue '${'q'.repeat(230)}...`, 'BROKER_UNAVAILABLE'],
  [`failed to perform operation on ${QUEUE} due to timeout`, 'BROKER_UNAVAILABLE'],
  [`failed to perform operation on ${QUEUE}: its leader may be stopping`, 'BROKER_UNAVAILABLE'],
])('translate classifies the reply "%s" as %s', (reply, expectedCode) => {
  const message = `Channel closed by server: 404 (NOT-FOUND) with message "NOT_FOUND - ${reply}"`;
  expect(translate(Object.assign(new Error(message), { code: 404 })).code).toBe(expectedCode);
});
