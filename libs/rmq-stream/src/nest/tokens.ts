import { enableCallTracking } from '../processing/call-scope.js';

export const ADAPTERS = Symbol('RmqStreamAdapters');
export const FEATURE_OPTIONS = Symbol('RmqStreamFeatureOptions');

export type EndpointKind = 'source' | 'sink';

export function tokenOf(kind: EndpointKind, name: string): string {
  return `RmqStream:${kind}:${name}`;
}

export interface Injection {
  readonly kind: EndpointKind;
  readonly name: string;
  /** The class that asks for it, where that is known. */
  readonly into?: object;
}

/**
 * Every source and sink that code in this process has asked for. Under `forRootAsync` the options
 * come after the providers are fixed, so this is where the providers' names come from.
 */
export const injections: Injection[] = [];

export function requestToken(kind: EndpointKind, name: string, into?: object): string {
  const isKnown = injections.some((it) => it.kind === kind && it.name === name && it.into === into);
  if (!isKnown) injections.push({ kind, name, into });
  if (kind === 'sink') enableCallTracking();
  return tokenOf(kind, name);
}

/** The provider token of a source's `RmqSource`. */
export function getSourceToken(name: string): string {
  return requestToken('source', name);
}

/** The provider token of a sink's `RmqSink`. */
export function getSinkToken(name: string): string {
  return requestToken('sink', name);
}
