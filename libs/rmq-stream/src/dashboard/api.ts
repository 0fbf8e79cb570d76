import { Logger } from '@nestjs/common';
import type { AppAdmin } from '../admin/app-admin.js';
import { groupLetters, optionsFor, viewLetter, type Watch } from '../admin/letters.js';
import { describe, printable, quote } from '../core/text.js';
import type { ReplayReport } from '../dead-letters/dead-letter-queue.js';
import type { Runtime } from '../runtime/runtime.js';
import { type Call, callSchema, type Replayed, type Results } from './calls.js';
import { Refusal } from './http.js';

const READING: readonly Call['do'][] = ['overview', 'source', 'key', 'letters', 'letter'];

function parse(text: string): Call {
  try {
    return callSchema.parse(JSON.parse(text));
  } catch (error) {
    throw new Refusal(400, `The call is not understood. Reload the page. (${describe(error)})`);
  }
}

function brief({ replayed, failed }: ReplayReport): Replayed {
  return { replayed, failed: failed.length, firstError: failed[0]?.error };
}

/** Runs the page's calls, and logs those that change something. */
export class DashboardApi {
  private readonly log = new Logger('RmqStreamDashboard');

  constructor(
    private readonly runtime: Runtime,
    private readonly admin: AppAdmin,
    private readonly isReadOnly: boolean,
  ) {}

  async run(text: string, watch: Watch): Promise<unknown> {
    const call = parse(text);
    if (call.do === 'overview' || READING.includes(call.do)) return this.perform(call, watch);
    if (this.isReadOnly) throw new Refusal(403, 'The dashboard is read-only.');
    const result = await this.perform(call, watch);
    const what =
      call.do === 'pause'
        ? call.isPaused
          ? 'pause'
          : 'resume'
        : `${call.do} of dead letters, ${JSON.stringify(result)}`;
    this.log.log(printable(`source ${quote(call.source)}: ${what}`));
    return result;
  }

  private async perform(call: Call, watch: Watch): Promise<Results[Call['do']] | undefined> {
    const { admin, isReadOnly } = this;
    if (call.do === 'overview') return { ...(await admin.overview()), isReadOnly };
    const source = this.runtime.source(call.source);
    switch (call.do) {
      case 'source':
        return { ...(await admin.inFlight(call.source)), isReadOnly };
      case 'key':
        return admin.key(call.source, call.key);
      case 'letters':
        return { groups: await groupLetters(source.deadLetters, call.id, watch), isReadOnly };
      case 'letter':
        return viewLetter(source.deadLetters, call.id, watch);
      case 'pause':
        return admin.setPaused(call.source, call.isPaused).then(() => null);
      case 'discard':
        return source.deadLetters.discard(optionsFor(call.selection, watch));
      case 'replay':
        return brief(await source.replay(optionsFor(call.selection, watch)));
      case 'mend': {
        const body = Buffer.from(call.body, call.bodyEncoding);
        return brief(
          await source.replay({ ...optionsFor({ ids: [call.id] }, watch), id: call.id, body }),
        );
      }
    }
  }
}
