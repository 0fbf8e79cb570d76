export { fromPglite } from '../stores/postgres/adapters/pglite.js';
export { type HarnessOptions, type SendOptions, StreamHarness } from './harness.js';
export type { RecordedQuery } from './harness-database.js';
export { type ConformanceCase, storeConformance } from './conformance/store-conformance.js';
