// Lists the field names in a scenario's trace. It decodes without the library, so it does not follow a rename there.
import { Packr } from 'msgpackr';

const packr = new Packr({ moreTypes: true, useBigIntExtension: true });
/** The string values of these fields are part of a format too. */
const DISCRIMINATORS = new Set([
  'about',
  'kind',
  'next',
  'rmq-stream-dead-kind',
  'rmq-stream-dead-reason',
]);
/** The keys in these fields are data, and differ between runs. */
const TIMING_DEPENDENT_TABLES = new Set(['emitted']);

/** Yields the path of each field in `value`. The elements of a list share one path. */
function* listPaths(value, path) {
  if (Array.isArray(value) || value instanceof Map) {
    for (const element of value.values()) {
      yield* listPaths(element, `${path}[]`);
    }
    return;
  }
  if (Object.prototype.toString.call(value) !== '[object Object]') {
    return;
  }
  for (const [name, child] of Object.entries(value)) {
    yield DISCRIMINATORS.has(name) ? `${path}.${name}=${child}` : `${path}.${name}`;
    if (!TIMING_DEPENDENT_TABLES.has(name)) {
      yield* listPaths(child, `${path}.${name}`);
    }
  }
}

/** An array at the top level is a tuple, whose elements each have their own path. */
function listFieldPaths(value) {
  if (!Array.isArray(value)) {
    return [...listPaths(value, '')];
  }
  return value.flatMap((element, index) => [...listPaths(element, `[${index}]`)]);
}

function selectHeaders(headers, prefix) {
  return Object.fromEntries(Object.entries(headers).filter(([name]) => name.startsWith(prefix)));
}

/** Yields `[format, version, value]` for each format that a published message contains. */
function* decodeMessage({ exchange, routingKey, headers, body }) {
  const jsonFormats = {
    marker: /\.rmq-stream\.marker\.\d+$/,
    'crash token': /\.rmq-stream\.crashes$/,
    'admin message': /\.rmq-stream\.admin\b/,
  };
  for (const [format, pattern] of Object.entries(jsonFormats)) {
    if (pattern.test(exchange || routingKey) && body.length > 0) {
      const value = JSON.parse(body);
      yield [format, value.format, value];
    }
  }
  if (headers['rmq-stream-waiting']) {
    const value = packr.unpack(body);
    yield ['delayed message', value[0], value];
  }
  if (headers['rmq-stream-replay']) {
    const value = packr.unpack(Buffer.from(headers['rmq-stream-replay'], 'base64'));
    yield ['replay header', value.format, value];
  }
  if (headers['rmq-stream-dead-kind'] === 'firing') {
    yield ['timer or window dead letter', headers['rmq-stream-dead-format'], packr.unpack(body)];
  }
  const headerFormats = {
    'dead letter': 'rmq-stream-dead-format',
    'held message': 'rmq-stream-held',
    pack: 'rmq-stream-pack',
  };
  const [format, versionHeader] = Object.entries(headerFormats).find(
    ([, name]) => name in headers,
  ) ?? ['other headers'];
  yield [format, headers[versionHeader], selectHeaders(headers, 'rmq-stream-')];
}

/** Returns `undefined` for a value that is not MessagePack, such as state in V8's format. */
function decodeStoreValue(bytes) {
  try {
    return packr.unpack(bytes);
  } catch {
    return undefined;
  }
}

function* decodeTrace({ messages, storeWrites, outboxPayloads }) {
  for (const message of messages) {
    yield* decodeMessage(message);
  }
  for (const [key, bytes] of storeWrites) {
    // The store's version covers all its keys, so a new version does not exempt any one of them.
    yield [`store key ${key.split('/')[0]}`, undefined, decodeStoreValue(bytes)];
  }
  for (const payload of outboxPayloads) {
    const value = packr.unpack(payload);
    yield ['outbox row', value[0], value];
  }
}

/** Returns, by format, the highest version in `trace` and the set of field paths. */
export function collectFields(trace) {
  const formats = new Map();
  for (const [format, version = 0, value] of decodeTrace(trace)) {
    const known = formats.get(format) ?? { version, paths: [] };
    formats.set(format, {
      version: Math.max(known.version, version),
      paths: new Set([...known.paths, ...listFieldPaths(value)]),
    });
  }
  return formats;
}

/**
 * Returns each format and field of `recordedTrace` that `currentTrace` lacks, as `<format>: <path>`.
 * A format whose version has increased is not compared.
 */
export function findMissingFields(recordedTrace, currentTrace) {
  const currentFormats = collectFields(currentTrace);
  return [...collectFields(recordedTrace)].flatMap(([format, recorded]) => {
    const current = currentFormats.get(format);
    if (!current) {
      return [format];
    }
    if (current.version > recorded.version) {
      return [];
    }
    const missingPaths = [...recorded.paths].filter((path) => !current.paths.has(path));
    return missingPaths.map((path) => `${format}: ${path}`);
  });
}
