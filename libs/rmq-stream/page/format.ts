import { shortDuration } from '../src/core/durations.js';

const NONE = '–';
const whole = new Intl.NumberFormat('en', { maximumFractionDigits: 0 });
const compact = new Intl.NumberFormat('en', { notation: 'compact', maximumFractionDigits: 1 });

export const count = (value: number | undefined): string =>
  value === undefined ? NONE : whole.format(value);
export const brief = (value: number): string => compact.format(value);
export const rate = (value: number): string => `${brief(value < 10 ? value : Math.round(value))}/s`;
export const span = (ms: number | undefined): string =>
  ms === undefined ? NONE : shortDuration(ms);
export const moment = (iso: string): string => (iso ? new Date(iso).toLocaleString() : NONE);
export const plural = (value: number, noun: string): string =>
  `${count(value)} ${noun}${value === 1 ? '' : 's'}`;

export const links = {
  source: (name: string): string => `#/sources/${encodeURIComponent(name)}`,
  letters: (name: string): string => `${links.source(name)}/letters`,
};
