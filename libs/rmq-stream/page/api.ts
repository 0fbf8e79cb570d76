import { useCallback, useEffect, useRef, useState } from 'preact/hooks';
import type { Call, Progress, Reply, Results } from '../src/dashboard/calls.js';

export type CallOf<Name> = Extract<Call, { do: Name }> & { do: Name };

const POLL = 2000;

async function send<Name extends Call['do']>(
  call: CallOf<Name>,
  signal: AbortSignal,
  onProgress?: (progress: Progress) => void,
): Promise<Results[Name]> {
  const request = {
    method: 'POST',
    headers: { 'x-rmq-stream': '1' },
    body: JSON.stringify(call),
    signal,
  };
  const response = await fetch(location.origin + location.pathname, request).catch(() => {
    throw new Error('The app cannot be reached.');
  });
  if (!response.headers.get('content-type')?.includes('ndjson')) {
    const isLogin = response.redirected || response.status === 401 || response.status === 403;
    throw new Error(
      isLogin
        ? 'You are no longer signed in. Reload the page.'
        : `The app answered with status ${response.status}.`,
    );
  }
  const reader = response.body!.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = '', part; !(part = await reader.read()).done;) {
    const lines = (rest + part.value).split('\n');
    rest = lines.pop()!;
    for (const reply of lines.map((line) => JSON.parse(line) as Reply)) {
      if ('error' in reply) throw new Error(reply.error);
      if ('result' in reply) return reply.result as Results[Name];
      onProgress?.(reply.progress);
    }
  }
  throw new Error('The connection ended before the answer. Part of the work may be done.');
}

export interface Live<Result> {
  readonly result?: Result | undefined;
  readonly error?: string;
  readonly refresh: () => void;
}

/** Repeats a call while the page is in view. After a failure, the last result stays. */
export function useLive<Name extends Call['do']>(call: CallOf<Name>): Live<Results[Name]> {
  const [state, setState] = useState<Omit<Live<Results[Name]>, 'refresh'>>({});
  const [round, setRound] = useState(0);
  useEffect(() => {
    const over = new AbortController();
    let timer: number | undefined;
    const poll = async (): Promise<void> => {
      try {
        if (!document.hidden || timer === undefined)
          setState({ result: await send(call, over.signal) });
      } catch (error) {
        if (!over.signal.aborted)
          setState(({ result }) => ({ result, error: (error as Error).message }));
      }
      if (!over.signal.aborted) timer = setTimeout(() => void poll(), POLL);
    };
    void poll();
    return () => (over.abort(), clearTimeout(timer));
  }, [JSON.stringify(call), round]);
  return { ...state, refresh: () => setRound(round + 1) };
}

export interface Task {
  readonly isBusy: boolean;
  readonly progress?: Progress;
  readonly error?: string;
  /** Gives nothing if the call fails or is stopped. */
  readonly run: <Name extends Call['do']>(call: CallOf<Name>) => Promise<Results[Name] | undefined>;
  readonly stop: () => void;
}

/** Runs one call at a time, and follows its progress. Leaving the screen stops it. */
export function useTask(): Task {
  const [state, setState] = useState<Omit<Task, 'run' | 'stop'>>({ isBusy: false });
  const current = useRef<AbortController | undefined>(undefined);
  const stop = useCallback(() => current.current?.abort(), []);
  useEffect(() => stop, []);
  const run: Task['run'] = async (call) => {
    stop();
    const own = (current.current = new AbortController());
    setState({ isBusy: true });
    let error: string | undefined;
    const result = await send(call, own.signal, (progress) =>
      setState({ isBusy: true, progress }),
    ).catch((thrown: Error) => {
      error = own.signal.aborted ? 'Stopped. What was done up to then stays done.' : thrown.message;
      return undefined;
    });
    if (current.current === own) setState({ isBusy: false, error });
    return result;
  };
  return { ...state, run, stop };
}
