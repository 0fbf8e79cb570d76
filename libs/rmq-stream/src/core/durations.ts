const UNITS = [
  [86_400_000, 'd'],
  [3_600_000, 'h'],
  [60_000, 'min'],
  [1000, 's'],
] as const;

/** Such as `350 ms`, `4.2 s` or `17 min`. */
export function shortDuration(ms: number): string {
  const [size, unit] = UNITS.find(([length]) => Math.abs(ms) >= length) ?? [1, 'ms'];
  const count = ms / size;
  return `${count.toFixed(size > 1 && Math.abs(count) < 10 ? 1 : 0)} ${unit}`;
}
