import { isUtf8 } from 'node:buffer';
import { isMap, isSet } from 'node:util/types';
import { hash } from 'node:crypto';
import { inspect } from 'node:util';
import { stringifyWithReplacer } from './json.js';

const CONTROL = /[\p{Cc}\u2028\u2029\u202a-\u202e\u2066-\u2069]/gu;
const URL_PASSWORD = /(\b[a-z][a-z0-9+]{1,15}:\/\/[^\s:/]{0,255}:)\S{0,1024}@/gi;

/** Escapes whatever could break a log line or drive a terminal. */
export function printable(text: string): string {
  return text.replace(CONTROL, (char) => `\\u${char.charCodeAt(0).toString(16).padStart(4, '0')}`);
}

export function clip(text: string, length: number): string {
  return text.length > length ? `${text.slice(0, length).toWellFormed()}…` : text;
}

export function quote(text: string): string {
  return printable(JSON.stringify(clip(text, 255)));
}

export function listNames(names: Iterable<string>): string {
  return [...names].map(quote).join(', ') || '(none)';
}

/** A short text for anything that can be thrown, without the passwords of URLs. */
export function describe(error: unknown): string {
  let text: string;
  try {
    const { message, errors } = Object(error) as { message?: unknown; errors?: unknown };
    if (typeof message === 'string' && message) text = message;
    else if (Array.isArray(errors)) text = errors.map(describe).join('; ');
    else text = typeof error === 'string' ? error : inspect(error, { breakLength: Infinity });
  } catch {
    text = 'an error that cannot be printed';
  }
  return clip(text.slice(0, 4000).replace(URL_PASSWORD, '$1***@'), 2000);
}

/** A URL-safe hash of `length` characters, six bits each. */
export function digest(data: string | Uint8Array, length: number): string {
  return hash('sha256', data, 'base64url').slice(0, length);
}

/** Fixed-width digits, so that keys sort as their numbers do. */
export function sortable(value: number): string {
  return String(value).padStart(16, '0');
}

/** Whether it is text with the mark that decoding leaves for bytes that are not UTF-8. */
export function isGarbled(value: unknown): boolean {
  return typeof value === 'string' && value.includes('\ufffd');
}

/** Bytes as text, with none of them lost. */
export function textOf(bytes: Buffer): string {
  return isUtf8(bytes) ? bytes.toString() : `base64:${bytes.toString('base64')}`;
}

/** The text as one word of a POSIX shell. */
export function shellWord(text: string): string {
  return /^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
}

/** JSON of anything that can be stored. A bigint becomes a string, which no reader rounds. */
export function toJson(value: unknown, indent = 0): string {
  const plain = (item: unknown): unknown =>
    typeof item === 'bigint' ? String(item) : isMap(item) || isSet(item) ? [...item] : item;
  return stringifyWithReplacer(value, plain, indent);
}

/** A key or an ID that user code gave. */
export function asText(value: unknown): string | undefined {
  if (Buffer.isBuffer(value)) return textOf(value);
  const isNumeric = typeof value === 'bigint' || Number.isFinite(value);
  return typeof value === 'string' ? value : isNumeric ? String(value) : undefined;
}
