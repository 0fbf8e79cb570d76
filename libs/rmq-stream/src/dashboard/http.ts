import type { IncomingHttpHeaders, IncomingMessage, ServerResponse } from 'node:http';
import { text } from 'node:stream/consumers';
import type { Watch } from '../admin/letters.js';
import { MIB } from '../core/limits.js';
import { describe } from '../core/text.js';
import type { Reply } from './calls.js';

const MOST_BYTES = 4 * MIB;
const PROGRESS_EVERY = 100;
const ALWAYS = { 'cache-control': 'no-store, no-transform', 'x-content-type-options': 'nosniff' };

/** A call that is refused before it runs. */
export class Refusal extends Error {
  constructor(
    readonly status: number,
    message: string,
  ) {
    super(message);
  }
}

export async function sendPage(response: ServerResponse): Promise<void> {
  const { html, contentSecurityPolicy } = await import('./page.js');
  response
    .writeHead(200, {
      ...ALWAYS,
      'content-type': 'text/html; charset=utf-8',
      'content-security-policy': contentSecurityPolicy,
    })
    .end(html);
}

/** No form can set a header, but the app's CORS settings may let a script do so. Browsers send `Sec-Fetch-Site` only over HTTPS and to localhost. */
function isFromOwnPage(headers: IncomingHttpHeaders): boolean {
  const { 'x-rmq-stream': mark, 'sec-fetch-site': site, origin, host } = headers;
  if (mark === undefined) return false;
  if (site !== undefined) return site === 'same-origin';

  return origin === undefined || (URL.canParse(origin) && new URL(origin).host === host);
}

/**
 * Answers a call with lines of JSON: its progress, and then its result or error. So a long call needs
 * no state on the server, and closing the request stops it. `parsed` is the body, if the platform has read it.
 */
export async function serve(
  request: IncomingMessage,
  parsed: unknown,
  response: ServerResponse,
  run: (call: string, watch: Watch) => Promise<unknown>,
): Promise<void> {
  const send = (reply: Reply, status = 200): void => {
    if (!response.headersSent)
      response.writeHead(status, {
        ...ALWAYS,
        'content-type': 'application/x-ndjson',
        'x-accel-buffering': 'no',
      });
    response.write(`${JSON.stringify(reply)}\n`);
  };
  const closed = new AbortController();
  response.once('close', () => closed.abort());
  let sentAt = -Infinity;
  const onProgress = (seen: number, total: number): void => {
    if (performance.now() - sentAt < PROGRESS_EVERY) return;
    sentAt = performance.now();
    send({ progress: { seen, total } });
  };
  try {
    if (!isFromOwnPage(request.headers))
      throw new Refusal(
        403,
        'This call did not come from the dashboard. Behind a proxy, use HTTPS or pass the Host header on.',
      );
    if (!(Number(request.headers['content-length']) <= MOST_BYTES))
      throw new Refusal(413, `A call must state its length, and may have ${MOST_BYTES / MIB} MiB.`);
    const call = typeof parsed === 'string' ? parsed : await text(request);
    send({ result: (await run(call, { signal: closed.signal, onProgress })) ?? null });
  } catch (error) {
    send({ error: describe(error) }, error instanceof Refusal ? error.status : 500);
  }
  response.end();
}
