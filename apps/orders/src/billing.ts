import { Injectable, UsePipes, ValidationPipe } from '@nestjs/common';
import { type StreamContext, StreamHandler } from 'nestjs-rmq-stream';
import { type Invoice, Order } from './order.js';

@Injectable()
export class Billing {
  /** An order that fails validation goes to the dead-letter queue, with the details. */
  @UsePipes(ValidationPipe)
  @StreamHandler({ source: 'orders', sink: 'invoices' })
  bill(order: Order, ctx: StreamContext<never, { reviews: Order }>): Invoice {
    if (order.flagged) ctx.emit('reviews', order);
    return { orderId: order.id, cents: order.cents };
  }
}
