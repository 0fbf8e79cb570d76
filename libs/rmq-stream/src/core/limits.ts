export const MIB = 1024 * 1024;

/** The stated limits. docs/limits.md lists them. */
export const LIMITS = {
  inflatedBytes: 64 * MIB,
  outputsPerMessage: 100_000,
  outputBytesPerMessage: 256 * MIB,
  /** amqplib encodes a header table into 64 KiB. The rest is room for the library's own. */
  headerBytes: 60_000,
  /** For headers and state. */
  nesting: 100,
  jsonNesting: 1000,
  integerDigits: 4096,
  keyBytes: 1024,
  stateBytesPerKey: 16 * MIB,
  timersPerKey: 1000,
  windowsPerMessage: 1000,
  recordsPerMessage: 100_000,
  waitingSends: 100_000,
  waitingSendBytes: 256 * MIB,
  prefetch: 65_535,
  partitions: 1024,
  /** Thirty days. */
  delay: 2_592_000_000,
} as const;
