import { usePrivateBroker } from './private-broker.js';
import { freePort } from './programs.js';

const port = await freePort();
export const management = `http://127.0.0.1:${port}`;
export const KEY = crypto.randomUUID();
export const base64url = (value) =>
  Buffer.from(typeof value === 'string' ? value : JSON.stringify(value)).toString('base64url');

/** A private broker with the management API, which also takes tokens that are signed with `KEY`. */
export const useManagedBroker = () =>
  usePrivateBroker({
    plugins: ['rabbitmq_management', 'rabbitmq_auth_backend_oauth2'],
    config: `
management.tcp.ip = 127.0.0.1
management.tcp.port = ${port}
auth_backends.1 = internal
auth_backends.2 = rabbit_auth_backend_oauth2`,
    advanced: `{rabbitmq_auth_backend_oauth2, [{resource_server_id, <<"rabbit">>}, {key_config, [{signing_keys,
    #{<<"key">> => {map, #{<<"kty">> => <<"oct">>, <<"alg">> => <<"HS256">>, <<"k">> => <<"${base64url(KEY)}">>}}}}]}]}`,
  });

export async function api(method, path, body = undefined) {
  const headers = {
    authorization: `Basic ${btoa('guest:guest')}`,
    'content-type': 'application/json',
  };
  const response = await fetch(`${management}/api/${path}`, {
    method,
    headers,
    body: JSON.stringify(body),
  });
  if (!response.ok) throw new Error(await response.text());
}
