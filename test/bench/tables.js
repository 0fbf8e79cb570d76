/** The tables of docs/performance.md. */
export const TABLES = {
  queues: { title: 'Queue to queue', scenarios: ['classic', 'quorum', 'staging-queues'] },
  bulk: { title: 'Packs and streams', scenarios: ['packs', 'stages', 'stream', 'large-stream'] },
  shapes: {
    title: 'Other messages and apps',
    scenarios: [
      '16b',
      '4kb',
      '64kb',
      '1mb',
      'headers',
      'fan-out',
      'filter',
      'pipelines',
      'delay',
      'send',
      'nest',
      'page',
    ],
  },
  features: {
    title: 'State and retries',
    scenarios: ['ids', 'state', 'lookups', 'delayed', 'replay', 'concurrency', 'replicas'],
  },
  databases: { title: 'Databases', scenarios: ['transactions', 'far-database'] },
  outbox: { title: 'The outbox', scenarios: ['outbox'] },
  waits: {
    title: 'Latency and idling, where less is better',
    scenarios: ['latency', 'lone-send', 'idle'],
  },
};
