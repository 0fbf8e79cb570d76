import type { VNode } from 'preact';
import { useEffect, useState } from 'preact/hooks';
import type { LetterView } from '../src/core/reports.js';
import { type CallOf, useTask } from './api.js';
import { moment, plural } from './format.js';
import type { Choice } from './letter-group.js';
import { Dialog, Empty, Fields, Problem, TaskStatus } from './parts.js';

const BASE64 = /^[a-z\d+/\s]*={0,2}\s*$/i;

interface Props {
  source: string;
  id: string;
  isReadOnly: boolean;
  choose: (choice: Choice) => void;
  mend: (call: CallOf<'mend'>) => void;
  onClose: () => void;
}

function Details({ details, stack, properties }: LetterView): VNode {
  return (
    <>
      <Fields
        of={{
          Error: details.error,
          Reason: details.reason,
          Failed: `${moment(details.failedAt ?? '')}, after ${plural(Number(details.attempts), 'attempt')}`,
          Kind:
            details.kind === 'message'
              ? undefined
              : details.kind === 'output'
                ? 'An output that was parked'
                : 'A timer or a window',
          Exchange: details.exchange,
          'Routing key': details.routingKey,
          'Letter ID': <code>{details.id}</code>,
        }}
      />
      {stack && (
        <details>
          <summary>Stack</summary>
          <pre>{stack}</pre>
        </details>
      )}
      <details>
        <summary>Properties and headers</summary>
        <pre>{properties}</pre>
      </details>
    </>
  );
}

export function LetterDialog({ source, id, isReadOnly, choose, mend, onClose }: Props): VNode {
  const task = useTask();
  const [letter, setLetter] = useState<LetterView | null | undefined>(undefined);
  const [edited, setEdited] = useState<string | undefined>(undefined);
  useEffect(() => void task.run({ do: 'letter', source, id }).then(setLetter), []);
  const body = edited === letter?.body ? undefined : edited;
  const isBase64 = letter?.bodyEncoding === 'base64';
  const isBroken = isBase64 && body !== undefined && !BASE64.test(body);
  const ask = (action: Choice['action']): void =>
    choose({ action, selection: { ids: [id] }, size: 1 });
  const replay = (): void =>
    body === undefined
      ? ask('replay')
      : mend({ do: 'mend', source, id, body, bodyEncoding: letter!.bodyEncoding });
  return (
    <Dialog title="Dead letter" onClose={onClose}>
      <TaskStatus task={task} doing="Reading" />
      {letter === null && <Empty>This letter is no longer in the queue.</Empty>}
      {letter && (
        <>
          <Details {...letter} />
          <label for="body">
            Body{' '}
            <small>
              {plural(letter.bytes, 'byte')}
              {isBase64 && ', in Base64'}
              {!letter.isWhole && '. This is its start. Use the CLI to change it.'}
            </small>
          </label>
          <textarea
            id="body"
            rows={9}
            spellcheck={false}
            readOnly={isReadOnly || !letter.isWhole}
            value={edited ?? letter.body}
            onInput={(event) => setEdited(event.currentTarget.value)}
          />
          <Problem>{isBroken && 'This is not Base64.'}</Problem>
        </>
      )}
      <div class="actions end">
        <button onClick={onClose}>Close</button>
        {letter && !isReadOnly && (
          <>
            <button class="danger" onClick={() => ask('discard')}>
              Discard
            </button>
            <button class="primary" disabled={isBroken} onClick={replay}>
              {body === undefined ? 'Replay' : 'Replay with this body'}
            </button>
          </>
        )}
      </div>
    </Dialog>
  );
}
