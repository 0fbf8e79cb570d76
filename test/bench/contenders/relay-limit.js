// The least that a safe relay can do: bare amqplib, batched acknowledgements and a corked socket.
import { connect } from 'amqplib';

export async function start({ url, hops: [[from, to]] }, job) {
  const [consuming, publishing] = [
    await connect(url, { noDelay: true }),
    await connect(url, { noDelay: true }),
  ];
  const [input, output] = [
    await consuming.createChannel(),
    await publishing.createConfirmChannel(),
  ];
  const socket = publishing.connection.stream;
  let batch;
  let previous = Promise.resolve();

  function seal() {
    const { last, confirmed } = batch;
    batch = undefined;
    previous = Promise.all([previous, confirmed]).then(() => input.ack(last, true));
    // amqplib writes its frames in a callback of its own, which comes before this one.
    setImmediate(() => socket.uncork());
  }

  await input.prefetch(1000);
  await input.consume(from, (message) => {
    if (!batch) {
      batch = { left: 0 };
      const own = batch;
      own.confirmed = new Promise(
        (resolve, reject) =>
          (own.onConfirm = (error) => (error ? reject(error) : --own.left === 0 && resolve())),
      );
      socket.cork();
      process.nextTick(seal);
    }
    batch.left++;
    batch.last = message;
    const body = Buffer.from(JSON.stringify(job.change(JSON.parse(message.content))));
    output.sendToQueue(to, body, { persistent: true }, batch.onConfirm);
  });
}
