import { Inject } from '@nestjs/common';
import { type EndpointKind, requestToken } from './tokens.js';

function inject(kind: EndpointKind, name: string): PropertyDecorator & ParameterDecorator {
  return (target: object, key: string | symbol | undefined, index?: number) => {
    const into = index === undefined ? target.constructor : target;
    Inject(requestToken(kind, name, into))(target, key, index!);
  };
}

/** Injects the `RmqSource` of this name. */
export function InjectSource(name: string): PropertyDecorator & ParameterDecorator {
  return inject('source', name);
}

/** Injects the `RmqSink` of this name. */
export function InjectSink(name: string): PropertyDecorator & ParameterDecorator {
  return inject('sink', name);
}
