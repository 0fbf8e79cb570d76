import { randomInt } from 'node:crypto';
import { newerFormat } from '../core/errors.js';
import { describe, toJson } from '../core/text.js';
import { type Keyring, SECRET_VARIABLE } from './keyring.js';
import {
  ADMIN_FORMAT,
  type AdminMessage,
  type Answer,
  type Question,
  type SendMessage,
} from './protocol.js';
import { createNonce, SessionCipher } from './session-cipher.js';

const MAX_REQUEST_NUMBER = 2 ** 48 - 1;

type ReplicaState<T> =
  | { readonly step: 'unauthenticated'; readonly reason: string }
  | { readonly step: 'requested'; readonly cipher: SessionCipher }
  | { readonly step: 'answered'; readonly answer: Answer<T> };

/** A client's side of the admin protocol, for one request to every replica that replies to its hello. */
export class PendingRequest<T> {
  /** Random, so that it differs from those of the requests that this process serves. */
  readonly number = randomInt(MAX_REQUEST_NUMBER);
  readonly nonce = createNonce();
  /** By the replica's queue. */
  private readonly replicas = new Map<string, ReplicaState<T>>();
  private verifyingCount = 0;

  constructor(
    private readonly question: Question,
    private readonly queue: string,
    private readonly keyring: Keyring,
    private readonly send: SendMessage,
  ) {}

  /** Whether no replica that has replied so far is still to respond. */
  get isSettled(): boolean {
    const states = [...this.replicas.values()];
    return this.verifyingCount === 0 && states.every(({ step }) => step !== 'requested');
  }

  /** Returns one answer for each replica. One that has not responded gets an error that names `timeoutMs`. */
  getAnswers(timeoutMs: number): Answer<T>[] {
    return [...this.replicas.values()].map((state) => {
      switch (state.step) {
        case 'answered':
          return state.answer;
        case 'unauthenticated':
          return { error: state.reason, isUnauthenticated: true };
        case 'requested':
          return { error: `A replica did not respond within ${timeoutMs / 1000} s.` };
      }
    });
  }

  /** Takes a message that has this request's `number`. */
  async handleMessage({ format, from, body }: AdminMessage): Promise<void> {
    if (!body) {
      this.markUnauthenticated(from, describeFormatMismatch(format));
    } else if (body.kind === 'challenge') {
      await this.sendRequest(from, body.nonce, body.proofs);
    } else if (body.kind === 'response') {
      this.acceptResponse(from, body.payload);
    }
  }

  private async sendRequest(
    replicaQueue: string,
    replicaNonce: string,
    proofs: readonly string[],
  ): Promise<void> {
    // Not read earlier: a replica that needs no store creates its secret when it gets the hello.
    this.verifyingCount++;
    const secrets = await this.keyring.getSecrets();
    this.verifyingCount--;
    const client = { clientQueue: this.queue, clientNonce: this.nonce };
    const cipher = secrets
      .map((secret) => new SessionCipher(secret, { ...client, replicaQueue, replicaNonce }))
      .find((candidate) => proofs.some((proof) => candidate.verifyProof(proof)));
    if (!cipher) {
      return this.markUnauthenticated(replicaQueue, this.describeSecretMismatch(proofs.length));
    }
    if (this.isAuthenticated(replicaQueue)) {
      return;
    }
    this.replicas.set(replicaQueue, { step: 'requested', cipher });
    const payload = cipher.encrypt('request', toJson(this.question));
    try {
      await this.send(replicaQueue, this.number, { kind: 'request', nonce: replicaNonce, payload });
    } catch (error) {
      if (this.replicas.get(replicaQueue)?.step === 'requested') {
        this.replicas.set(replicaQueue, { step: 'answered', answer: { error: describe(error) } });
      }
    }
  }

  private acceptResponse(replicaQueue: string, payload: string): void {
    const state = this.replicas.get(replicaQueue);
    const plaintext = state?.step === 'requested' && state.cipher.decrypt('response', payload);
    if (plaintext) {
      const answer = JSON.parse(plaintext) as Answer<T>;
      this.replicas.set(replicaQueue, { step: 'answered', answer });
    }
  }

  /** Anyone can claim a replica's queue as `from`, so this never overrides an authenticated state. */
  private markUnauthenticated(replicaQueue: string, reason: string): void {
    if (!this.isAuthenticated(replicaQueue)) {
      this.replicas.set(replicaQueue, { step: 'unauthenticated', reason });
    }
  }

  private isAuthenticated(replicaQueue: string): boolean {
    const step = this.replicas.get(replicaQueue)?.step;
    return step === 'requested' || step === 'answered';
  }

  private describeSecretMismatch(proofCount: number): string {
    const sharedSecret = `set ${SECRET_VARIABLE} to one value for every replica and the CLI`;
    if (proofCount === 0) {
      return `A replica has no admin secret, since it cannot keep one in its store. To give it one, ${sharedSecret}.`;
    }
    return (
      `A replica requires an admin secret that this process does not have. It has ${this.keyring.describeSecrets()}. ` +
      `Run the CLI in the app's working directory, or name the app's store with --directory or --postgres. ` +
      `If replicas share no store, ${sharedSecret}.`
    );
  }
}

function describeFormatMismatch(format: number): string {
  if (format > ADMIN_FORMAT) {
    return newerFormat("A replica's admin message", format, ADMIN_FORMAT).message;
  }
  return `A replica uses admin messages of format version ${format}, which have no authentication. Upgrade nestjs-rmq-stream on it, or use the CLI of its release.`;
}
