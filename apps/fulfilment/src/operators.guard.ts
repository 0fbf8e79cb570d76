import { hash, timingSafeEqual } from 'node:crypto';
import {
  type CanActivate,
  type ExecutionContext,
  Injectable,
  UnauthorizedException,
} from '@nestjs/common';
import type { IncomingMessage, ServerResponse } from 'node:http';
import { settings } from './settings.js';

/** Lets in the user `operator`, whom the browser asks for the password. With none set, it lets in nobody. */
@Injectable()
export class OperatorsGuard implements CanActivate {
  canActivate(context: ExecutionContext): boolean {
    const http = context.switchToHttp();
    const { authorization = '' } = http.getRequest<IncomingMessage>().headers;
    const expected = `Basic ${Buffer.from(`operator:${settings.operatorPassword}`).toString('base64')}`;
    const isRight = timingSafeEqual(
      hash('sha256', authorization, 'buffer'),
      hash('sha256', expected, 'buffer'),
    );
    if (isRight && settings.operatorPassword) return true;
    http.getResponse<ServerResponse>().setHeader('www-authenticate', 'Basic realm="streams"');
    throw new UnauthorizedException();
  }
}
