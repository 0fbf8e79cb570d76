import { buildLibrary } from '../build.js';
import { bundleWorker } from '../bundles.js';
import startSharedServers from './servers.js';

export default async function setUpFaultTests() {
  buildLibrary();
  await Promise.all([bundleWorker(), startSharedServers()]);
}
