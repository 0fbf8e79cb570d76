// Dead letters as an operator sorts through them.
import { decodeText, inflate } from '../codecs/content.js';
import type { LetterGroup, LetterView } from '../core/reports.js';
import { clip, toJson } from '../core/text.js';
import type { DeadLetterQueue, ReplayOptions } from '../dead-letters/dead-letter-queue.js';
import type { DeadLetter } from '../dead-letters/letter.js';

const MOST = { groups: 100, listed: 100, shownBytes: 500_000 };
/** What differs between errors of one kind: quoted text, and words with a digit in them. */
const PARTICULARS = /"[^"]*"|(?<!\w)'[^']*'|[\w.:-]*\d[\w.:-]*/g;

export type Watch = Pick<ReplayOptions, 'signal' | 'onProgress'>;

/** Some letters by their own IDs, or a group as far as it had come when it was shown. */
export type Selection =
  | { readonly ids: readonly string[] }
  | {
      readonly reason: string;
      readonly pattern: string;
      readonly until: string;
      readonly count: number;
    };

function patternOf(error: string): string {
  return clip(error, 300).replace(PARTICULARS, '…');
}

/** Largest first. */
export async function groupLetters(
  queue: DeadLetterQueue,
  id: string | undefined,
  watch: Watch,
): Promise<LetterGroup[]> {
  const groups = new Map<string, LetterGroup>();
  await queue.each({ id, ...watch }, ({ id, reason, error, failedAt, attempts, properties }) => {
    const own = patternOf(error);
    const pattern = groups.size < MOST.groups || groups.has(`${reason} ${own}`) ? own : undefined;
    const name = pattern === undefined ? reason : `${reason} ${pattern}`;
    if (!groups.has(name))
      groups.set(name, {
        reason,
        pattern,
        count: 0,
        firstAt: failedAt,
        lastAt: failedAt,
        letters: [],
      });
    const group = groups.get(name)!;
    if (failedAt < group.firstAt) group.firstAt = failedAt;
    if (failedAt > group.lastAt) group.lastAt = failedAt;
    if (group.count++ < MOST.listed)
      group.letters.push({
        id,
        correlationId: properties.correlationId,
        failedAt,
        attempts,
        error: clip(error, 300),
      });
  });
  return [...groups.values()].sort((a, b) => b.count - a.count);
}

/** The options that pick a selection. */
export function optionsFor(selection: Selection, { signal, onProgress }: Watch): ReplayOptions {
  if (!('ids' in selection)) {
    const { reason, pattern, until } = selection;
    let left = selection.count;
    return {
      signal,
      onProgress,
      where: (it) =>
        it.reason === reason &&
        it.failedAt <= until &&
        patternOf(it.error) === pattern &&
        left-- > 0,
    };
  }
  const selectedIds = new Set(selection.ids);
  return { signal, onProgress, where: ({ id }) => selectedIds.has(id) };
}

export async function viewLetter(
  queue: DeadLetterQueue,
  id: string,
  watch: Watch,
): Promise<LetterView | undefined> {
  const found: DeadLetter[] = [];
  await queue.each(optionsFor({ ids: [id] }, watch), (letter) => (found[0] ??= letter));
  if (!found[0]) return undefined;
  const { body, properties, stack, ...details } = found[0];
  const given = Object.entries(details).filter(([, value]) => value !== undefined && value !== '');
  const shown = textOf(found[0]);
  return {
    id,
    details: Object.fromEntries(given.map(([name, value]) => [name, String(value)])),
    stack,
    properties: toJson(properties, 2),
    bytes: body.length,
    ...shown,
    body: shown.body.slice(0, MOST.shownBytes),
    isWhole: shown.body.length <= MOST.shownBytes,
  };
}

function textOf({ body, properties }: DeadLetter): Pick<LetterView, 'body' | 'bodyEncoding'> {
  try {
    return { body: decodeText(inflate(body, properties), properties), bodyEncoding: 'utf8' };
  } catch {
    return { body: body.toString('base64'), bodyEncoding: 'base64' };
  }
}
