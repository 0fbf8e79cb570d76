import { buildSampleApps } from '../build.js';
import startSharedServers from './servers.js';

export default async function setUpSampleTests() {
  buildSampleApps();
  await startSharedServers();
}
