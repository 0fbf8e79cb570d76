import { spawn } from 'node:child_process';
import { once } from 'node:events';

/** A process in a group of its own, which ends with its children when this one does. */
export class Child {
  output = '';
  alive = true;

  constructor(command, args, { ipc = false, ...options } = {}) {
    const stdio = ['ignore', 'pipe', 'pipe', ...(ipc ? ['ipc'] : [])];
    this.process = spawn(command, args, { detached: true, stdio, ...options });
    for (const stream of [this.process.stdout, this.process.stderr]) {
      stream.on('data', (chunk) => (this.output = (this.output + chunk).slice(-200_000)));
    }
    // Its input closes when this process ends, however that happens. Exit hooks do not run under jest.
    const guard = spawn('sh', ['-c', `read _; kill -9 -${this.process.pid}`], {
      detached: true,
      stdio: ['pipe', 'ignore', 'ignore'],
    });
    this.exited = once(this.process, 'exit').then(([code, signal]) => {
      this.signal('SIGKILL');
      this.alive = false;
      guard.kill('SIGKILL');
      return code ?? signal;
    });
  }

  signal(name) {
    try {
      if (this.alive) process.kill(-this.process.pid, name);
    } catch {
      // The group is empty.
    }
  }

  /** Gives the exit code, or the signal's name. */
  kill(name = 'SIGKILL') {
    this.signal(name);
    return this.exited;
  }
}
