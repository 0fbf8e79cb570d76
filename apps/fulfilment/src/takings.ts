import { Injectable } from '@nestjs/common';
import { type ClosedWindow, StreamHandler } from 'nestjs-rmq-stream';
import type { PaidOrder } from './model.js';

@Injectable()
export class Takings {
  @StreamHandler<PaidOrder, number>({
    source: 'sales',
    sink: 'takings',
    key: (sale) => sale.shop,
    window: {
      calendar: 'day',
      timeZone: 'Europe/Paris',
      time: (sale) => sale.paidAt,
      grace: 3_600_000,
      initial: 0,
      add: (cents, sale) => cents + sale.cents,
    },
  })
  byDay({ key, start, value }: ClosedWindow<number>): { shop: string; day: Date; cents: number } {
    return { shop: key, day: new Date(start), cents: value };
  }
}
