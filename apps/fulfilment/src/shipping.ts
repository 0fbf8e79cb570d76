import { Injectable } from '@nestjs/common';
import { type StreamContext, StreamHandler } from 'nestjs-rmq-stream';
import { Carrier } from './carrier.js';
import type { Customer, PaidOrder, StatusChange } from './model.js';

@Injectable()
export class Shipping {
  constructor(private readonly carrier: Carrier) {}

  @StreamHandler<Customer, Customer>({
    source: 'customers',
    key: (customer) => customer.id,
    state: { name: 'customers' },
  })
  remember(customer: Customer, ctx: StreamContext<Customer>): void {
    ctx.state.set(customer);
  }

  @StreamHandler({
    source: 'paid',
    sink: 'changes',
    concurrency: 10,
    rateLimit: { max: 100, duration: 1000 },
    retry: { attempts: 2, delayed: [1000, 10_000, 60_000, 600_000] },
  })
  async book(order: PaidOrder, ctx: StreamContext): Promise<StatusChange> {
    const customer = await ctx.lookup<Customer>('customers', order.customer);
    // A new customer may be a moment behind their first order.
    if (!customer) throw new Error(`The customer ${order.customer} is not known`);
    return {
      id: order.id,
      status: 'booked',
      tracking: await this.carrier.book(order.id, customer.address, ctx.signal),
    };
  }
}
