import { handler, numbered, range, useBroker } from '../support/app.js';
import { usePrivateBroker } from '../support/private-broker.js';

const broker = usePrivateBroker({
  impatient: false,
  advanced: '{rabbit, [{dead_letter_worker_consumer_prefetch, 1000}]}',
});
const t = useBroker(() => broker.url);

test("a staged sink keeps flowing when the broker's mover may have 1,000 outputs in hand", async () => {
  await t.client.declare(t.out, 'classic');
  await t.feed(numbered(35_000));
  await t.start(
    handler((value) => ({ ...value, pad: 'x'.repeat(200) })),
    { source: { guarantee: 'exactly-once' } },
  );
  expect(await t.numbers(35_000)).toEqual(range(35_000));
  expect(t.logged(/holding outputs/)).toEqual([]);
});
