// The small pieces that every screen uses.
import type { ComponentChildren, VNode } from 'preact';
import { useEffect, useRef } from 'preact/hooks';
import type { SourceReport } from '../src/core/reports.js';
import type { Task } from './api.js';
import { count } from './format.js';

interface Parent {
  children: ComponentChildren;
}

/** A message that has run for this long is worth a look. */
const SLOW = 10_000;

export function moodOf({
  state,
  oldestMs = 0,
}: Pick<SourceReport, 'state' | 'oldestMs'>): 'bad' | 'warn' | 'good' | 'calm' {
  if (state === 'stalled') return 'bad';
  if (state === 'paused' || oldestMs > SLOW) return 'warn';
  return state === 'running' ? 'good' : 'calm';
}

export function StateBadge({ of }: { of: Pick<SourceReport, 'state' | 'oldestMs'> }): VNode {
  const mood = moodOf(of);
  const text =
    of.state === 'idle'
      ? 'not consumed'
      : of.state === 'running' && mood === 'warn'
        ? 'slow'
        : of.state;
  return <span class={`badge ${mood}`}>{text}</span>;
}

export function Card({
  title,
  tools,
  children,
}: Parent & { title: string; tools?: ComponentChildren }): VNode {
  return (
    <section class="card" aria-label={title}>
      <header>
        <h2>{title}</h2>
        {tools}
      </header>
      {children}
    </section>
  );
}

export function Figures({ of }: { of: Record<string, ComponentChildren> }): VNode {
  return (
    <dl class="figures">
      {Object.entries(of).map(
        ([name, value]) =>
          value !== undefined && (
            <div key={name}>
              <dt>{name}</dt>
              <dd>{value}</dd>
            </div>
          ),
      )}
    </dl>
  );
}

export function Fields({ of }: { of: Readonly<Record<string, ComponentChildren>> }): VNode {
  return (
    <dl class="fields">
      {Object.entries(of).map(
        ([name, value]) => value !== undefined && [<dt>{name}</dt>, <dd>{value}</dd>],
      )}
    </dl>
  );
}

/** A column whose name starts with `#` holds numbers. */
export function Table({
  label,
  columns,
  children,
}: Parent & { label: string; columns: readonly string[] }): VNode {
  return (
    <div class="scroll" tabIndex={0} role="group" aria-label={label}>
      <table>
        <thead>
          <tr>
            {columns.map((name) => (
              <th key={name} scope="col" class={name.startsWith('#') ? 'number' : ''}>
                {name.replace(/^#/, '')}
              </th>
            ))}
          </tr>
        </thead>
        <tbody>{children}</tbody>
      </table>
    </div>
  );
}

export function Empty({ children }: Parent): VNode {
  return <p class="empty">{children}</p>;
}

export function Problem({ children }: Parent): VNode | null {
  return children ? (
    <div class="problem" role="alert">
      {children}
    </div>
  ) : null;
}

/** What a screen shows until its first result, and above a result that is no longer fresh. */
export function Freshness({ result, error }: { result?: unknown; error?: string }): VNode | null {
  if (error)
    return (
      <Problem>
        {error} {result ? 'These figures are the last that came. ' : ''}Trying again…
      </Problem>
    );
  return result ? null : (
    <p class="empty" role="status">
      Loading…
    </p>
  );
}

export function TaskStatus({ task, doing }: { task: Task; doing: string }): VNode {
  const { isBusy, progress, error, stop } = task;
  if (!isBusy) return <Problem>{error}</Problem>;
  return (
    <div class="task" role="status">
      <span>
        {doing}
        {progress ? ` ${count(progress.seen)} of ${count(progress.total)}` : '…'}
      </span>
      {progress ? (
        <progress aria-label={doing} value={progress.seen} max={progress.total} />
      ) : (
        <progress aria-label={doing} />
      )}
      <button onClick={stop}>Stop</button>
    </div>
  );
}

export function Dialog({
  title,
  onClose,
  children,
}: Parent & { title: string; onClose: () => void }): VNode {
  const dialog = useRef<HTMLDialogElement>(null);
  useEffect(() => {
    const opener = document.activeElement as HTMLElement | null;
    dialog.current!.showModal();
    return () => opener?.focus();
  }, []);
  return (
    <dialog ref={dialog} aria-label={title} onClose={onClose}>
      <h2>{title}</h2>
      {children}
    </dialog>
  );
}

export interface Question {
  readonly title: string;
  readonly text: string;
  readonly action: string;
  readonly onYes: () => void;
}

export function Confirm({
  title,
  text,
  action,
  onYes,
  onClose,
}: Question & { onClose: () => void }): VNode {
  return (
    <Dialog title={title} onClose={onClose}>
      <p>{text}</p>
      <div class="actions end">
        <button onClick={onClose}>Cancel</button>
        <button
          class={action === 'Discard' ? 'danger' : 'primary'}
          onClick={() => (onClose(), onYes())}
        >
          {action}
        </button>
      </div>
    </Dialog>
  );
}
