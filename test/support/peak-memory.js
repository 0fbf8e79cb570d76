import { readFileSync } from 'node:fs';

/** The most memory that this process has held. On Linux, `maxRSS` starts at its parent's. */
export function peakBytes() {
  if (process.platform !== 'linux') return process.resourceUsage().maxRSS * 1024;
  return /VmHWM:\s*(\d+)/.exec(readFileSync('/proc/self/status', 'utf8'))[1] * 1024;
}

/** What a process holds now, without the files that it maps, as LevelDB does its tables. */
export function ownBytes(pid) {
  return /RssAnon:\s*(\d+)/.exec(readFileSync(`/proc/${pid}/status`, 'utf8'))[1] * 1024;
}
