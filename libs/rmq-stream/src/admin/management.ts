import { RmqStreamError } from '../core/errors.js';
import { describe, quote } from '../core/text.js';

/** A policy's keys and values. */
export type PolicyDefinition = Readonly<Record<string, unknown>>;

export interface QueueReport {
  readonly name: string;
  readonly type: string;
  readonly durable: boolean;
  readonly arguments: Readonly<Record<string, unknown>>;
  /** Dead letters that the broker has yet to deliver. */
  readonly messages_dlx?: number | undefined;
  /** The names of the policies that the broker applies. */
  readonly policy?: string | null;
  readonly operator_policy?: string | null;
  /** Absent for a queue that does not exist yet, and on a broker that does not report it. */
  readonly effective_policy_definition?: PolicyDefinition | null;
}

export interface Policy {
  readonly name: string;
  readonly pattern: string;
  readonly 'apply-to': string;
  readonly priority: number;
  readonly definition: PolicyDefinition;
}

export type Permissions = Readonly<Record<'configure' | 'write' | 'read', string>>;

/** What a broker's management API says about one vhost and one user. */
export interface BrokerReport {
  readonly vhost: string;
  readonly user: string;
  readonly product: string;
  readonly version: string;
  /** The type of a queue that is declared without `x-queue-type`. */
  readonly defaultQueueType: string;
  readonly queues: readonly QueueReport[];
  readonly policies: readonly Policy[];
  readonly operatorPolicies: readonly Policy[];
  /** `null` if the user has none in the vhost, and absent if only an administrator may ask. */
  readonly permissions: Permissions | null | undefined;
  readonly limits: Readonly<Record<string, number>>;
  readonly userLimits: Readonly<Record<string, number>>;
  readonly alarms: readonly string[];
  /** What the login was not allowed to read. */
  readonly unread: readonly string[];
}

const DEADLINE = 30_000;

/** `api` holds the login. `user` is the app's. */
export async function readBroker(api: URL, vhost: string, user: string): Promise<BrokerReport> {
  const login = Buffer.from(
    `${decodeURIComponent(api.username)}:${decodeURIComponent(api.password)}`,
  );
  const base = `${api.origin}${api.pathname.replace(/\/(api\/?)?$/, '')}/api`;
  const unread: string[] = [];
  const [inVhost, ofUser] = [encodeURIComponent(vhost), encodeURIComponent(user)];

  async function get<T>(path: string, optional?: string): Promise<T | null | undefined> {
    const options = {
      headers: { authorization: `Basic ${login.toString('base64')}` },
      signal: AbortSignal.timeout(DEADLINE),
    };
    const response = await fetch(`${base}/${path}`, options).catch((error: Error) => {
      const text = `Cannot reach the management API at ${base} (${describe(error.cause ?? error)}). Enable rabbitmq_management, or pass --management`;
      throw new RmqStreamError('BROKER_UNAVAILABLE', text);
    });
    if (response.ok) return (await response.json()) as T;
    if (optional && response.status === 404) return null;
    if (optional) return void unread.push(optional);
    const advice =
      response.status === 404
        ? `Check that the vhost ${quote(vhost)} exists`
        : 'Log in as a user with the tag "administrator" or "policymaker"';
    throw new RmqStreamError(
      'ACCESS_REFUSED',
      `The management API answered ${response.status} for ${path}. ${advice}`,
    );
  }

  /** The statistics lag by seconds, and the policies in them do too. The list without statistics is current. */
  async function listQueues(): Promise<QueueReport[]> {
    const queues = (await get<QueueReport[]>(`queues/${inVhost}?disable_stats=true`))!;
    const statistics = (await get<QueueReport[]>(`queues/${inVhost}`))!;
    const heldCounts = new Map(statistics.map((queue) => [queue.name, queue.messages_dlx]));
    return queues.map((queue) => ({ ...queue, messages_dlx: heldCounts.get(queue.name) }));
  }

  type Limits = { value: Record<string, number> }[];
  const overview = (await get<Record<string, string | undefined>>('overview'))!;
  const nodes = await get<{ name: string; mem_alarm: boolean; disk_free_alarm: boolean }[]>(
    'nodes',
    'alarms',
  );
  // Only an administrator may read `vhosts/<name>`, and any login may read the list.
  const vhosts = await get<{ name: string; default_queue_type?: string }[]>(
    'vhosts',
    'default queue type',
  );
  const defaultQueueType = [
    vhosts?.find(({ name }) => name === vhost)?.default_queue_type,
    overview.default_queue_type,
  ].find((type) => type && type !== 'undefined');
  return {
    vhost,
    user,
    product: overview.lavinmq_version ? 'LavinMQ' : (overview.product_name ?? 'RabbitMQ'),
    version: overview.rabbitmq_version ?? overview.lavinmq_version ?? '',
    defaultQueueType: defaultQueueType ?? 'classic',
    queues: await listQueues(),
    policies: (await get<Policy[]>(`policies/${inVhost}`))!,
    operatorPolicies:
      (await get<Policy[]>(`operator-policies/${inVhost}`, 'operator policies')) ?? [],
    permissions: await get<Permissions>(`permissions/${inVhost}/${ofUser}`, 'permissions'),
    limits: (await get<Limits>(`vhost-limits/${inVhost}`, 'limits of the vhost'))?.[0]?.value ?? {},
    userLimits:
      (await get<Limits>(`user-limits/${ofUser}`, 'limits of the user'))?.[0]?.value ?? {},
    alarms: (nodes ?? [])
      .filter((it) => it.mem_alarm || it.disk_free_alarm)
      .map(({ name }) => name),
    unread,
  };
}
