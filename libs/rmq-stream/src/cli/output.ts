import { createInterface } from 'node:readline/promises';
import { type Command, InvalidArgumentError } from 'commander';
import { isUtf8 } from 'node:buffer';
import { clip, printable, toJson } from '../core/text.js';

export function print(text: string): void {
  process.stdout.write(`${text}\n`);
}

export function printJson(value: unknown): void {
  print(toJson(value, 2).split('\n').map(printable).join('\n'));
}

export function printTable(head: string[], rows: (string | number)[][]): void {
  const cells = [head, ...rows].map((row) => row.map((cell) => printable(clip(String(cell), 80))));
  const widths = head.map((_, column) =>
    cells.reduce((most, row) => Math.max(most, row[column]!.length), 0),
  );
  for (const row of cells)
    print(
      row
        .map((cell, column) => cell.padEnd(widths[column]!))
        .join('  ')
        .trimEnd(),
    );
}

/** A body as text where it is text, and otherwise as base64. */
export function showBody(body: Buffer): { body: string; bodyEncoding: 'utf8' | 'base64' } {
  const bodyEncoding = isUtf8(body) ? 'utf8' : 'base64';
  return { body: body.toString(bodyEncoding), bodyEncoding };
}

/** Draws on a terminal only, so that logs and pipes stay clean. */
export function drawProgress(done: number, total: number, what = ''): void {
  if (!process.stderr.isTTY) return;
  const filled = Math.round((30 * done) / Math.max(total, 1));
  process.stderr.write(
    `\r[${'#'.repeat(filled).padEnd(30, '-')}] ${done}${total < Infinity ? `/${total}` : ''}  ${printable(what)}\x1b[K${done >= total ? '\n' : ''}`,
  );
}

export function printFields(fields: Readonly<Record<string, string | number | undefined>>): void {
  const given = Object.entries(fields).filter(([, value]) => value !== undefined);
  const width = 2 + Math.max(...given.map(([name]) => name.length));
  for (const [name, value] of given)
    print(
      name.padEnd(width) +
        String(value)
          .split('\n')
          .map(printable)
          .join(`\n${' '.repeat(width)}`),
    );
}

/** Says what a command will do, and ends the program unless the operator agrees. */
export async function confirm(command: Command, effects: readonly string[]): Promise<void> {
  const text = effects.map((it) => `  - ${printable(it)}\n`).join('');
  const { yes, json } = command.opts<{ yes?: boolean; json?: boolean }>();
  if (!yes || !json) process.stderr.write(`This will:\n${text}`);
  if (yes) return;
  if (!process.stdin.isTTY) command.error('error: nothing was changed. Pass --yes to go on');
  const terminal = createInterface({ input: process.stdin, output: process.stderr });
  const answer = await terminal.question('Go on? [y/N] ').finally(() => terminal.close());
  if (!/^y(es)?$/i.test(answer.trim())) command.error('Nothing was changed.');
}

export function wholeNumber(text: string): number {
  if (/^\d+$/.test(text)) return Number(text);
  throw new InvalidArgumentError('Expected a whole number.');
}
