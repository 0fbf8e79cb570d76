// What the page can ask for, and what it gets.
import { z } from 'zod';
import type {
  InFlightReport,
  KeyReport,
  LetterGroup,
  LetterView,
  Overview,
  SourceOutline,
} from '../core/reports.js';

const source = z.string();
const selection = z.union([
  z.object({ ids: z.array(z.string()).min(1) }),
  z.object({ reason: z.string(), pattern: z.string(), until: z.string(), count: z.int() }),
]);

export const callSchema = z.discriminatedUnion('do', [
  z.object({ do: z.literal('overview') }),
  z.object({ do: z.literal('source'), source }),
  z.object({ do: z.literal('key'), source, key: z.string() }),
  z.object({ do: z.literal('letters'), source, id: z.string().optional() }),
  z.object({ do: z.literal('letter'), source, id: z.string() }),
  z.object({ do: z.literal('pause'), source, isPaused: z.boolean() }),
  z.object({ do: z.literal('discard'), source, selection }),
  z.object({ do: z.literal('replay'), source, selection }),
  z.object({
    do: z.literal('mend'),
    source,
    id: z.string(),
    body: z.string(),
    bodyEncoding: z.enum(['utf8', 'base64']),
  }),
]);

export type Call = z.output<typeof callSchema>;

export interface Replayed {
  readonly replayed: number;
  readonly failed: number;
  readonly firstError: string | undefined;
}

export interface Results {
  overview: Overview & { readonly isReadOnly: boolean };
  source: SourceOutline & InFlightReport & { readonly isReadOnly: boolean };
  key: KeyReport;
  letters: { readonly groups: LetterGroup[]; readonly isReadOnly: boolean };
  letter: LetterView | null;
  pause: null;
  discard: number;
  replay: Replayed;
  mend: Replayed;
}

export interface Progress {
  readonly seen: number;
  readonly total: number;
}

export type Reply =
  { readonly progress: Progress } | { readonly result: unknown } | { readonly error: string };
