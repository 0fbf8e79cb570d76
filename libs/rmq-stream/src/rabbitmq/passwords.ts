import type { ChannelModel } from 'amqplib';
import { RmqStreamError } from '../core/errors.js';
import { describe } from '../core/text.js';
import { abortable, atMost, ignore, type MaybePromise, sleep } from '../core/waiting.js';

export type PasswordSource = () => MaybePromise<string>;

/** How often the source is asked for a newer password. */
const ASK = { soonest: 500, latest: 30_000 };

export async function passwordFrom(source: PasswordSource): Promise<string> {
  let password: unknown;
  try {
    password = await source();
  } catch (error) {
    throw new Error(`the "password" function failed: ${describe(error)}`, { cause: error });
  }
  if (typeof password === 'string') return password;
  throw new RmqStreamError('INVALID_OPTIONS', 'The "password" function must give a string');
}

/** For a JSON Web Token, the milliseconds until it expires. */
function lifeLeft(password: string): number {
  try {
    const { exp } = JSON.parse(Buffer.from(password.split('.')[1]!, 'base64url').toString()) as {
      exp: number;
    };
    return exp * 1000 - Date.now() || Infinity;
  } catch {
    return Infinity;
  }
}

/** Gives the broker each new password while the connection lasts. If that fails until the old one expires, reconnecting reports why. */
export async function keepRenewed(
  model: ChannelModel,
  source: PasswordSource,
  first: string,
): Promise<void> {
  const closed = new AbortController();
  model.once('close', () => closed.abort());
  for (let current = first; ;) {
    await sleep(Math.min(Math.max(lifeLeft(current) / 3, ASK.soonest), ASK.latest), closed.signal);
    if (closed.signal.aborted) return;
    const password = await atMost(ASK.latest, passwordFrom(source));
    if (password === undefined || password === current) continue;
    const updated = model.updateSecret(Buffer.from(password), 'renewed').then(() => true);
    if (await abortable(updated, closed.signal).catch(ignore)) current = password;
  }
}
