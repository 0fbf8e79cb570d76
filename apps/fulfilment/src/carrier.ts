import { Injectable } from '@nestjs/common';
import { RetryLaterError } from 'nestjs-rmq-stream';
import { settings } from './settings.js';

/** A partner's HTTP API, which fails now and then and allows 100 calls a second. */
@Injectable()
export class Carrier {
  /** Gives the tracking number. Booking an order again gives the same one. */
  async book(orderId: string, address: string, signal: AbortSignal): Promise<string> {
    const url = `${settings.carrier}/bookings/${encodeURIComponent(orderId)}`;
    const response = await fetch(url, { method: 'PUT', body: address, signal });
    const text = await response.text();
    const after = Number(response.headers.get('retry-after'));
    if (after) throw new RetryLaterError('The carrier is busy', after * 1000);
    if (!response.ok) throw new Error(`The carrier answered ${response.status}`);
    return text;
  }
}
