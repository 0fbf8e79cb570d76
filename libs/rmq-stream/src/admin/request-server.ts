import { newerFormat } from '../core/errors.js';
import { describe, toJson } from '../core/text.js';
import type { Keyring } from './keyring.js';
import {
  ADMIN_FORMAT,
  type AdminMessage,
  type Answer,
  type Question,
  questionSchema,
  type SendMessage,
} from './protocol.js';
import { createNonce, SessionCipher } from './session-cipher.js';

/** How long after its challenge a request is accepted. It includes the client's first read of its store. */
const CHALLENGE_TTL_MS = 30_000;
/** Bounds the memory that unauthenticated peers can use. */
const MAX_OPEN_CHALLENGES = 10_000;

const UPGRADE_REQUIRED =
  `The replica refuses admin messages of format version 1, which have no authentication. ` +
  `Upgrade nestjs-rmq-stream where this request came from.`;

/** What a replica does with admin requests. */
export interface RequestHandler {
  /** Is called only for an authenticated request, and at most once for each. */
  answerQuestion(question: Question): Promise<unknown>;
  /** Is called with the reason when a message has another format version. */
  reportRefusal(reason: string): void;
}

interface OpenChallenge {
  /** One for each secret that the replica knows. */
  readonly ciphers: readonly SessionCipher[];
  readonly expiresAt: number;
}

/** A replica's side of the admin protocol. */
export class RequestServer {
  /** By the replica's nonce, oldest first. */
  private readonly challenges = new Map<string, OpenChallenge>();

  constructor(
    private readonly queue: string,
    private readonly keyring: Keyring,
    private readonly handler: RequestHandler,
    private readonly send: SendMessage,
  ) {}

  /** Replies to a hello or a request, refuses other format versions, and ignores everything else. */
  async handleMessage(message: AdminMessage): Promise<void> {
    const { body } = message;
    if (!body) {
      await this.refuseFormat(message);
    } else if (body.kind === 'hello') {
      await this.sendChallenge(message, body.nonce);
    } else if (body.kind === 'request') {
      await this.sendResponse(message, body.nonce, body.payload);
    }
  }

  private async sendChallenge({ from, number }: AdminMessage, clientNonce: string): Promise<void> {
    const replicaNonce = createNonce();
    const handshake = { clientQueue: from, clientNonce, replicaQueue: this.queue, replicaNonce };
    const secrets = await this.keyring.getSecrets();
    const ciphers = secrets.map((secret) => new SessionCipher(secret, handshake));
    this.challenges.set(replicaNonce, { ciphers, expiresAt: performance.now() + CHALLENGE_TTL_MS });
    this.evictChallenges();
    const proofs = ciphers.map((cipher) => cipher.createProof());
    await this.send(from, number, { kind: 'challenge', nonce: replicaNonce, proofs });
  }

  private async sendResponse(
    { from, number }: AdminMessage,
    replicaNonce: string,
    payload: string,
  ): Promise<void> {
    this.evictChallenges();
    for (const cipher of this.challenges.get(replicaNonce)?.ciphers ?? []) {
      const plaintext = cipher.decrypt('request', payload);
      if (plaintext !== undefined) {
        // Only now, so that a forged request cannot use up the challenge of a genuine one.
        this.challenges.delete(replicaNonce);
        const answer = toJson(await this.runRequest(plaintext));
        const response = cipher.encrypt('response', answer);
        return this.send(from, number, { kind: 'response', payload: response });
      }
    }
  }

  private async runRequest(plaintext: string): Promise<Answer<unknown>> {
    try {
      const question = questionSchema.parse(JSON.parse(plaintext));
      return { value: await this.handler.answerQuestion(question) };
    } catch (error) {
      return { error: describe(error) };
    }
  }

  private async refuseFormat(message: AdminMessage): Promise<void> {
    const { format, from, number, kind, isVersionProbe } = message;
    if (format > ADMIN_FORMAT) {
      this.handler.reportRefusal(newerFormat('An admin message', format, ADMIN_FORMAT).message);
      await this.send(from, number, { kind: 'unsupported-format' });
    } else if (kind === 'question' && !isVersionProbe) {
      this.handler.reportRefusal(UPGRADE_REQUIRED);
      await this.send(from, number, { format: 1, kind: 'answer', error: UPGRADE_REQUIRED });
    }
  }

  private evictChallenges(): void {
    for (const [nonce, { expiresAt }] of this.challenges) {
      if (expiresAt > performance.now() && this.challenges.size <= MAX_OPEN_CHALLENGES) {
        return;
      }
      this.challenges.delete(nonce);
    }
  }
}
