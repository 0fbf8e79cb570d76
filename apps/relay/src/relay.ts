import { Injectable } from '@nestjs/common';
import { StreamHandler } from 'nestjs-rmq-stream';

@Injectable()
export class Relay {
  /** Change the text here. Return nothing to filter a message out. */
  @StreamHandler({ source: 'input', sink: 'output' })
  relay(text: string): string {
    return text;
  }
}
