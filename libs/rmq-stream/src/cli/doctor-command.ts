import { type Command, Option } from 'commander';
import { diagnose } from '../admin/doctor.js';
import { readBroker } from '../admin/management.js';
import { printable, quote } from '../core/text.js';
import { print, printJson } from './output.js';

interface Flags {
  url: string;
  management?: string;
  json?: boolean;
}

function parseUrl(text: string, flag: string): URL {
  if (URL.canParse(text)) return new URL(text);
  throw new Error(`${flag} must be a URL, with its password percent-encoded.`);
}

async function doctor(sources: string[], flags: Flags): Promise<void> {
  const broker = parseUrl(flags.url, '--url');
  const standard =
    broker.protocol === 'amqps:'
      ? `https://${broker.hostname}:15671`
      : `http://${broker.hostname}:15672`;
  const api = parseUrl(flags.management ?? standard, '--management');
  if (!api.username)
    [api.username, api.password] = [
      broker.username || 'guest',
      broker.username ? broker.password : 'guest',
    ];
  const vhost = decodeURIComponent(broker.pathname.slice(1)) || '/';
  const report = await readBroker(api, vhost, decodeURIComponent(broker.username) || 'guest');
  const { findings, unchecked } = diagnose(report, sources);

  if (findings.length > 0) process.exitCode = 1;
  if (flags.json) return printJson({ findings, unread: [...report.unread, ...unchecked] });
  for (const { subject, problem, fix } of findings)
    print(`${printable(`${subject} ${problem}.`)}\n  ${printable(fix)}\n`);
  if (report.unread.length > 0)
    print(`Not checked, since this login may not read them: ${report.unread.join(', ')}.`);
  if (unchecked.length > 0) {
    print(`Not checked, since doctor cannot evaluate their patterns: ${unchecked.join(', ')}.`);
  }
  const count = `${findings.length || 'No'} problem${findings.length === 1 ? '' : 's'}`;
  print(printable(`${count} in vhost ${quote(vhost)} of ${report.product} ${report.version}.`));
}

export function addDoctorCommand(program: Command): void {
  program
    .command('doctor')
    .description('find the policies, permissions and limits that would break a guarantee')
    .argument('[queues...]', 'the source queues (default: those that have a dead-letter queue)')
    .addOption(
      new Option('--url <url>', "the broker, with the app's user and vhost")
        .env('RABBITMQ_URL')
        .default('amqp://localhost'),
    )
    .addOption(
      new Option(
        '--management <url>',
        "the management API, with a login if that is not the app's",
      ).env('RABBITMQ_MANAGEMENT_URL'),
    )
    .option('--json', 'print JSON')
    .action(doctor);
}
