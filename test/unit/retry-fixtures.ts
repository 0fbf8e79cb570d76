import { classify } from '../../libs/rmq-stream/src/processing/failure.js';
import { OutageDetector } from '../../libs/rmq-stream/src/processing/outage.js';
import { Retries } from '../../libs/rmq-stream/src/processing/retries.js';
import { createHealthReporter, installVirtualClock } from './support.js';

export const FAILURE = classify(new Error('Refused'));

/** Returns the fields of a `WorkItem` that `Retries` reads. `wait` marks a delayed retry. */
export function createItem(retry = {}, wait?: { round: number; attempts: number }): any {
  const config = { retry: { attempts: 3, delay: 100, maxDelay: 1000, ...retry } };
  return { handler: { name: 'billing.bill', config }, record: { wait } };
}

/** Installs a virtual clock, so the caller must call `restoreRealTime` after the test. */
export function createRetries() {
  const clock = installVirtualClock();
  const { health, infoLines } = createHealthReporter();
  const [draining, stopping] = [new AbortController(), new AbortController()];
  const shutdownSignals = {
    draining: draining.signal,
    stopping: stopping.signal,
    abandoned: new AbortController().signal,
  };
  const counts: any = { retries: 0 };
  /** The waits during which `Retries` has released its scheduler slot. */
  const slotReleases: Promise<void>[] = [];
  const releaseSlot = (wait: Promise<void>) => {
    slotReleases.push(wait);
    return wait;
  };
  const outages = new OutageDetector(health, clock);
  const retries = new Retries(outages, releaseSlot, clock, health, counts, shutdownSignals);
  return { retries, outages, clock, health, infoLines, counts, draining, stopping, slotReleases };
}
