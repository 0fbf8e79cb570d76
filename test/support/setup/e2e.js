import { buildLibrary } from '../build.js';
import startSharedServers from './servers.js';

/** The CLI and the dashboard's page come from the build. */
export default async function setUpEndToEndTests() {
  buildLibrary();
  await startSharedServers();
}
