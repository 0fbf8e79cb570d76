#!/usr/bin/env node
import { Command, CommanderError } from 'commander';
import { describe, printable } from '../core/text.js';
import { addDeadLetterCommands } from './dead-letter-commands.js';
import { addDoctorCommand } from './doctor-command.js';
import { addStatusCommands } from './status-commands.js';
import { addStoreCommands } from './store-commands.js';

const WRONG_USE = 2;

const program = new Command('rmq-stream')
  .description(
    'Looks into apps that use nestjs-rmq-stream, and repairs their dead letters and stores.',
  )
  .addHelpText('after', '\nExit codes: 0 done, 1 failed, 2 wrong use, 130 interrupted.')
  .configureOutput({ outputError: (text, write) => write(describe(text)) })
  .exitOverride();
addStatusCommands(program);
addDeadLetterCommands(program);
addStoreCommands(program);
addDoctorCommand(program);

// A reader such as `head` may leave early.
process.stdout.on('error', () => process.exit());
try {
  await program.parseAsync();
} catch (error) {
  if (error instanceof CommanderError) process.exitCode = error.exitCode === 0 ? 0 : WRONG_USE;
  else {
    process.stderr.write(`error: ${printable(describe(error))}\n`);
    process.exitCode = 1;
  }
}
