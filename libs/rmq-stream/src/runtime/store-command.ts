import type { CheckpointStore } from '../core/store.js';
import { shellWord } from '../core/text.js';
import type { ConnectionConfig } from '../options/connection-schema.js';

/** The `rmq-stream store` command that acts on this app's broker and store. It holds no password. */
export function storeCommand(
  action: string,
  scope: string,
  connection: ConnectionConfig,
  store: CheckpointStore,
): string {
  const [verb, ...flags] = action.split(' ');
  const url = guestUrlOf(connection);
  const broker = url ? shellWord(url) : '"$RABBITMQ_URL"';
  return [
    'rmq-stream store',
    verb,
    shellWord(scope),
    ...flags,
    '--url',
    broker,
    store.cliFlags ?? [],
  ]
    .flat()
    .join(' ');
}

function guestUrlOf({
  url,
  username,
  password,
  port,
  vhost,
  tls,
}: ConnectionConfig): string | undefined {
  const [first] = [url].flat();
  if (!first || [username, password, port, vhost, tls].some((it) => it !== undefined))
    return undefined;
  const parsed = new URL(first);
  if (!['', 'guest'].includes(parsed.username) || parsed.password !== parsed.username)
    return undefined;
  return `${parsed.protocol}//${parsed.host}${parsed.pathname}`;
}
