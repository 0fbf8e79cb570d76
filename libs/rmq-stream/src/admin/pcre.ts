// The broker's patterns are PCRE, matched against the bytes of a name. This translates them for JavaScript's engine.
import { createContext, Script } from 'node:vm';

/** Bounds catastrophic backtracking. */
const MATCH_TIMEOUT_MS = 1000;
const MATCH_SCRIPT = new Script('regExp.test(subject)');

/** Constructs whose meaning for bytes above 127 depends on the broker's character tables. */
const LOCALE_DEPENDENT = /\\[wsb]|\[:|\(\?[a-z]*i/i;

const POSIX_CLASSES = new Map([
  ['alnum', 'a-zA-Z0-9'],
  ['alpha', 'a-zA-Z'],
  ['blank', '\\t\\x20'],
  ['digit', '0-9'],
  ['graph', '!-~'],
  ['lower', 'a-z'],
  ['print', '\\x20-~'],
  ['punct', '!-/:-@\\[-`{-~'],
  ['space', '\\s'],
  ['upper', 'A-Z'],
  ['word', '\\w'],
  ['xdigit', '0-9a-fA-F'],
]);

/** The options that a pattern can set. Names hold no line break, so `m` and `s` change nothing. */
interface Options {
  isCaseless: boolean;
  isExtended: boolean;
}

/** Matches names against the broker's patterns, and translates each pattern once. */
export class PcreMatcher {
  private readonly context = createContext();
  /** `undefined` marks a pattern that is not supported, or that has timed out. */
  private readonly translations = new Map<string, RegExp | undefined>();

  /** Returns whether `pattern` matches `name`, or `undefined` if only the broker can tell. Never throws. */
  matchName(pattern: string, name: string): boolean | undefined {
    if (!this.translations.has(pattern)) {
      this.translations.set(pattern, translatePattern(pattern));
    }
    const regExp = this.translations.get(pattern);
    const subject = toByteString(name);
    if (!regExp || (subject !== name && LOCALE_DEPENDENT.test(pattern))) {
      return undefined;
    }
    try {
      Object.assign(this.context, { regExp, subject });
      return MATCH_SCRIPT.runInContext(this.context, { timeout: MATCH_TIMEOUT_MS }) as boolean;
    } catch {
      this.translations.set(pattern, undefined);
      return undefined;
    }
  }
}

/** Returns one character for each UTF-8 byte of `text`. */
function toByteString(text: string): string {
  return Buffer.from(text).toString('latin1');
}

function escapeByte(code: number): string {
  return `\\x${code.toString(16).padStart(2, '0')}`;
}

function translatePattern(pattern: string): RegExp | undefined {
  const unquoted = toByteString(pattern).replace(
    /\\Q(.*?)(?:\\E|$)|\\./gs,
    (escape, quoted: string | undefined) =>
      quoted?.replace(/./gs, (character) => escapeByte(character.charCodeAt(0))) ?? escape,
  );
  try {
    return new RegExp(new Translator(unquoted).translate());
  } catch {
    return undefined;
  }
}

/** A recursive-descent parser that throws at what it does not support: back references, recursion, conditions, verbs and `\p`. */
class Translator {
  private atomicGroupCount = 0;
  private lookbehindDepth = 0;

  constructor(private remaining: string) {}

  translate(): string {
    const source = this.readAlternatives({ isCaseless: false, isExtended: false });
    this.expect(/^$/);
    return source;
  }

  /** Reads up to the end of the current group. An option that is set in it lasts to that end. */
  private readAlternatives(inherited: Options): string {
    const options = { ...inherited };
    let source = '';
    for (this.skipComments(options); !/^(\)|$)/.test(this.remaining); this.skipComments(options)) {
      const setting = this.consume(/^\(\?([imsx]*)(?:-([imsx]*))?\)/);
      if (setting) {
        applySetting(options, setting);
      } else if (this.consume(/^\|/)) {
        source += '|';
      } else {
        source += this.readQuantifier(this.readAtom(options), options);
      }
    }
    return source;
  }

  private readQuantifier(atom: string, options: Options): string {
    this.skipComments(options);
    const quantifier = this.consume(/^([*+?]|\{\d+(?:,\d*)?\})([?+]?)/);
    if (!quantifier) {
      return atom;
    }
    const [whole, count, mode] = quantifier;
    return mode === '+' ? this.makeAtomic(atom + count) : atom + whole;
  }

  private readAtom(options: Options): string {
    if (this.consume(/^(\^|\\A)/)) {
      return '^';
    }
    if (this.consume(/^(\$|\\[zZ])/)) {
      return '$';
    }
    const unchanged = this.consume(/^(\.|\\[bBdDsSwW])/);
    if (unchanged) {
      return unchanged[0];
    }
    if (this.consume(/^\(/)) {
      return this.readGroup(options);
    }
    // `{,n}` is literal text up to PCRE2 10.42, and a quantifier after it.
    this.expect(/^(?![*+?]|\{[\d, ]+\})/);
    const source = this.consume(/^\[/) ? this.readClass() : this.readLiteral();
    return options.isCaseless ? expandCaseless(source) : source;
  }

  private readGroup(inherited: Options): string {
    const options = { ...inherited };
    const setting = this.consume(/^\?([imsx]*)(?:-([imsx]*))?:/);
    if (setting) {
      applySetting(options, setting);
    }
    const [prefix] = setting ? [''] : this.expect(/^(\?<?[=!]|\?[>|]|\?P?<\w+>|\?'\w+'|(?![?*]))/);
    const depthIncrement = /^\?<[=!]/.test(prefix) ? 1 : 0;
    this.lookbehindDepth += depthIncrement;
    const body = this.readAlternatives(options);
    this.lookbehindDepth -= depthIncrement;
    this.expect(/^\)/);
    if (prefix === '?>') {
      return this.makeAtomic(body);
    }
    return /[=!]$/.test(prefix) ? `(${prefix}${body})` : `(?:${body})`;
  }

  private readClass(): string {
    const negation = this.consume(/^\^/) ? '^' : '';
    let members = '';
    // A `]` in the first position is a member.
    do {
      members += this.readClassMember();
    } while (!this.consume(/^\]/));
    return `[${negation}${members}]`;
  }

  private readClassMember(): string {
    const posixClass = this.consume(/^\[:(\^?\w+):\]/);
    if (posixClass) {
      return POSIX_CLASSES.get(posixClass[1]!) ?? this.fail();
    }
    const shorthand = this.consume(/^\\[dDsSwW]/);
    if (shorthand) {
      return shorthand[0];
    }
    const first = this.readLiteral();
    return this.consume(/^-(?!\])/) ? `${first}-${this.readLiteral()}` : first;
  }

  private readLiteral(): string {
    const hex = this.consume(/^\\x(?:([\da-fA-F]{2})|\{([\da-fA-F]{1,2})\})/);
    if (hex) {
      return escapeByte(parseInt(hex[1] ?? hex[2]!, 16));
    }
    const [literal] = this.expect(/^([^\\]|\\[^a-zA-Z0-9])/);
    return escapeByte(literal.charCodeAt(literal.length - 1));
  }

  /** A lookahead never backtracks, and a back reference consumes what it matched. A lookbehind has a fixed length, and needs neither. */
  private makeAtomic(source: string): string {
    if (this.lookbehindDepth > 0) {
      return `(?:${source})`;
    }
    const name = `atomic${this.atomicGroupCount++}`;
    return `(?:(?=(?<${name}>${source}))\\k<${name}>)`;
  }

  private skipComments({ isExtended }: Options): void {
    this.consume(isExtended ? /^(\(\?#[^)]*\)|[ \t\r\n]|#[^\n]*)+/ : /^(\(\?#[^)]*\))+/);
  }

  private consume(token: RegExp): RegExpExecArray | undefined {
    const match = token.exec(this.remaining) ?? undefined;
    this.remaining = this.remaining.slice(match?.[0].length ?? 0);
    return match;
  }

  private expect(token: RegExp): RegExpExecArray {
    return this.consume(token) ?? this.fail();
  }

  private fail(): never {
    throw new SyntaxError(`Unsupported PCRE syntax at ${JSON.stringify(this.remaining)}`);
  }
}

function applySetting(options: Options, [, enabled = '', disabled = '']: RegExpExecArray): void {
  const isSet = (letter: string, current: boolean): boolean =>
    (current || enabled.includes(letter)) && !disabled.includes(letter);
  options.isCaseless = isSet('i', options.isCaseless);
  options.isExtended = isSet('x', options.isExtended);
}

/** Returns a class of the bytes that `source` matches in any case. Node 20 cannot apply `i` to part of a pattern. */
function expandCaseless(source: string): string {
  const caseless = new RegExp(source, 'i');
  const codes = Array.from({ length: 256 }, (_, code) => code);
  const members = codes.filter((code) => caseless.test(String.fromCharCode(code)));
  return `[${members.map(escapeByte).join('')}]`;
}
