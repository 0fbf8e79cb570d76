// What is measured. `compare` lists [contender, against, metric], where the metric defaults to the rate.
const ours = { library: 'ours' };
const direct = { ...ours, exact: true, direct: true };
const staged = { ...ours, exact: true };
const tuned = { library: 'golevelup', tuned: true };
const inbox = { ...tuned, inbox: true };

const relay = (title, type) => ({
  title,
  type,
  count: 80_000,
  contenders: {
    defaults: ours,
    'exactly-once, direct': direct,
    'exactly-once, staged': { ...staged, count: 35_000 },
    'staged, with the broker setting': { ...staged, count: 35_000, moverWindow: 1000 },
    'PostgreSQL, direct': { ...direct, onPostgres: true },
    'PostgreSQL, staged': { ...staged, onPostgres: true, count: 35_000 },

    'relay limit': { library: 'relay-limit' },
    'golevelup, tuned': tuned,
    'golevelup, defaults': { library: 'golevelup', count: 15_000 },
    'Nest transport, tuned': { library: 'nest', count: 40_000 },
    inbox: { ...inbox, count: 15_000 },
  },
  compare: [
    ['defaults', 'golevelup, defaults'],
    ['defaults', 'golevelup, tuned'],

    ['defaults', 'Nest transport, tuned'],
    ['defaults', 'relay limit'],
    ...[
      'exactly-once, direct',
      'exactly-once, staged',
      'staged, with the broker setting',
      'PostgreSQL, direct',
      'PostgreSQL, staged',
    ].map((name) => [name, 'inbox']),
  ],
});

const versus = (title, settings, metric) => ({
  title,
  ...settings,
  contenders: { defaults: ours, 'golevelup, tuned': tuned },
  compare: [['defaults', 'golevelup, tuned', metric]],
});

const transactions = (title, settings) => ({
  title,
  orm: true,
  ...settings,
  contenders: {
    'concurrency 8': { ...direct, onPostgres: true, concurrency: 8 },
    'concurrency 1': { ...direct, onPostgres: true, count: settings.count / 4 },
    'batch of 100, concurrency 8': {
      ...direct,
      onPostgres: true,
      batch: 100,
      concurrency: 8,
      count: settings.count * 6,
    },
    'golevelup, tuned': tuned,
  },
  compare: [
    ['concurrency 8', 'golevelup, tuned'],
    ['concurrency 1', 'golevelup, tuned'],
    ['batch of 100, concurrency 8', 'golevelup, tuned'],
  ],
});
const outbox = { library: 'outbox' };

const packed = { pack: true, packedInput: 'whole', count: 500_000 };

export const SCENARIOS = {
  classic: relay('Classic', 'classic'),
  quorum: relay('Quorum', 'quorum'),
  packs: {
    title: 'Packed hop',
    contenders: {
      'exactly-once, direct': { ...direct, ...packed },
      'exactly-once, staged': { ...staged, ...packed },
      'records with their own IDs': { ...direct, ...packed, packedInput: true, count: 200_000 },
      '4 KB records': { ...direct, ...packed, bytes: 4096, count: 50_000 },
      'golevelup, tuned': { ...tuned, count: 60_000 },
    },
    compare: [
      ...['exactly-once, direct', 'exactly-once, staged', 'records with their own IDs'].map(
        (it) => [it, 'golevelup, tuned'],
      ),
      ['4 KB records'],
    ],
  },
  stream: {
    title: 'Stream to stream, exactly once',
    type: 'stream',
    count: 400_000,
    contenders: {
      'stream protocol': { ...staged, overStreamProtocol: true },
      AMQP: { ...staged, count: 25_000 },
      'stream client': { library: 'stream-client' },
    },
    compare: [
      ['stream protocol', 'stream client'],
      ['AMQP', 'stream client'],
    ],
  },
  'large-stream': {
    title: 'The same with 16 KB bodies',
    type: 'stream',
    bytes: 16_384,
    count: 15_000,
    contenders: {
      'stream protocol': { ...staged, overStreamProtocol: true },
      'stream client': { library: 'stream-client' },
    },
    compare: [['stream protocol', 'stream client']],
  },
  'staging-queues': {
    title: 'Staged',
    count: 35_000,
    contenders: { 'four staging queues': { ...staged, pipelines: 4 }, one: staged },
    compare: [['four staging queues', 'one']],
  },
  stages: {
    title: 'Three stages',
    stages: 3,
    count: 20_000,
    contenders: { 'packed between': { ...ours, pack: 'between' }, 'golevelup, tuned': tuned },
    compare: [['packed between', 'golevelup, tuned']],
  },
  latency: {
    title: 'p99 at 1,000 a second',
    mode: 'latency',
    count: 9000,
    contenders: {
      defaults: ours,
      'exactly-once, direct': direct,
      'exactly-once, staged': staged,
      'golevelup, tuned': tuned,
      inbox,
    },
    compare: [
      ['defaults', 'golevelup, tuned', 'p99'],
      ['exactly-once, direct', 'inbox', 'p99'],
      ['exactly-once, staged', 'inbox', 'p99'],
    ],
  },
  ids: {
    title: 'Dedup',
    count: 60_000,
    contenders: {
      'ten million stored IDs': { ...direct, prefill: 'ids' },
      'an empty store': direct,
    },
    compare: [['ten million stored IDs', 'an empty store']],
  },
  state: {
    title: 'State',
    count: 60_000,
    contenders: {
      '10,000 keys': { ...direct, keys: 10_000 },
      '5 million keys': { ...direct, keys: 5_000_000, prefill: 'keys' },
      windows: { ...direct, window: true },
      'batches of 100': { ...direct, batch: 100 },
      'join of two queues': { ...direct, keys: 10_000, stateName: 'joined', pipelines: 2 },
      'inbox and counter': { ...inbox, keys: 10_000, count: 12_000 },
    },
    compare: [
      ['10,000 keys', 'inbox and counter'],
      ['5 million keys', '10,000 keys'],
      ['join of two queues', '10,000 keys'],
      ['windows'],
      ['batches of 100'],
    ],
  },
  concurrency: {
    title: '10 ms handlers at concurrency 100',
    handlerMs: 10,
    count: 30_000,
    contenders: { defaults: { ...ours, concurrency: 100 } },
    compare: [['defaults']],
  },
  replicas: {
    title: 'Replicas, 10 ms handlers',
    handlerMs: 10,
    contenders: {
      three: { ...staged, onPostgres: true, concurrency: 10, replicas: 3, count: 12_000 },
      one: { ...staged, onPostgres: true, concurrency: 10, count: 4000 },
    },
    compare: [['three', 'one']],
  },
  transactions: transactions('A TypeORM insert', { count: 12_000 }),
  'far-database': transactions('The same, 1 ms away', {
    count: 5000,
    databaseDelay: 1,
  }),
  outbox: {
    title: 'A backlog in the outbox',
    mode: 'send',
    contenders: {
      direct: { ...outbox, direct: true },
      staged: outbox,
      'pg-transactional-outbox': { ...outbox, peer: true, count: 6000 },
    },
    compare: [
      ['direct', 'pg-transactional-outbox'],
      ['staged', 'pg-transactional-outbox'],
    ],
  },
  'lone-send': {
    title: 'Median for a lone `sendOnCommit()`',
    mode: 'lone',
    count: 35,
    contenders: { direct: { ...outbox, direct: true }, staged: outbox },
    compare: [
      ['direct', undefined, 'p50'],
      ['staged', undefined, 'p50'],
    ],
  },
  lookups: {
    title: 'Five million keys',
    count: 80_000,
    concurrency: 100,
    contenders: {
      'with a look-up': { ...direct, lookUp: 5_000_000, prefill: 'table' },
      without: direct,
    },
    compare: [['with a look-up', 'without']],
  },
  delayed: {
    title: 'Delayed retries',
    count: 100_000,
    contenders: { 'with 5%': { ...direct, deferEvery: 20 }, 'with none': direct },
    compare: [['with 5%', 'with none']],
  },
  nest: {
    title: 'Nest',
    contenders: {
      plain: ours,
      enhancers: { ...ours, enhancers: true },
      'request scope': { ...ours, requestScope: true },
      telemetry: { ...ours, telemetry: true },
      'golevelup with enhancers': { ...tuned, enhancers: true },
    },
    compare: [
      ['enhancers', 'golevelup with enhancers'],
      ['request scope', 'plain'],
      ['telemetry', 'plain'],
    ],
  },
  page: {
    title: 'Dashboard',
    count: 150_000,
    contenders: {
      'a page open': { ...ours, page: 'open' },
      'none open': { ...ours, page: 'closed' },
    },
    compare: [['a page open', 'none open']],
  },
  send: versus('`send()`', { mode: 'send', count: 80_000 }),
  replay: {
    title: 'Replay of dead letters',
    mode: 'replay',
    count: 10_000,
    contenders: { defaults: ours },
    compare: [['defaults']],
  },
  '16b': versus('16-byte bodies', { bytes: 16 }),
  '4kb': versus('4 KB bodies', { bytes: 4096, count: 15_000 }),
  '64kb': versus('64 KB bodies', { bytes: 65_536, count: 2000 }),
  '1mb': versus('1 MB bodies', { bytes: 1_000_000, count: 120 }),
  headers: versus('30 headers', { headers: 30, count: 20_000 }),
  'fan-out': versus('Fan-out of 10', { fanOut: 10, count: 4000 }),
  filter: versus('A filter that drops 99%', { filter: true, count: 60_000 }),
  pipelines: versus('50 pipelines', { pipelines: 50 }),
  delay: versus('5 ms network delay each way', { delay: 5, count: 30_000 }),
  idle: {
    title: 'CPU a second, 10 idle sources',
    mode: 'idle',
    pipelines: 10,
    count: 0,
    contenders: {
      defaults: ours,
      'exactly-once, staged': staged,
      'a page open': { ...ours, page: 'open' },
      'golevelup, tuned': tuned,
    },
    compare: ['defaults', 'exactly-once, staged', 'a page open'].map((it) => [
      it,
      'golevelup, tuned',
      'cpu',
    ]),
  },
};

export const DEFAULTS = {
  type: 'classic',
  count: 40_000,
  bytes: 256,
  stages: 1,
  pipelines: 1,
  replicas: 1,
};
