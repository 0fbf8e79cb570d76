import { Injectable } from '@nestjs/common';
import { type FiredTimer, type StreamContext, StreamHandler } from 'nestjs-rmq-stream';
import type { PaidOrder, Payment, PlacedOrder, StatusChange } from './model.js';
import { settings } from './settings.js';

/** Either may come first. */
interface Halves {
  order?: PlacedOrder;
  payment?: Payment;
}

type Context = StreamContext<
  Halves,
  { paid: PaidOrder; sales: PaidOrder; changes: StatusChange; refunds: Payment }
>;

const state = { name: 'fulfilment', initial: {} };

/** Joins each order with its payment. An order that stays alone is cancelled, and a payment is refunded. */
@Injectable()
export class Matching {
  @StreamHandler<PlacedOrder, Halves>({
    source: 'orders',
    key: (order) => order.id,
    state,
    onTimer: 'giveUp',
  })
  ordered(order: PlacedOrder, ctx: Context): void {
    this.match({ ...ctx.state.get(), order }, ctx);
  }

  @StreamHandler<Payment, Halves>({ source: 'payments', key: (payment) => payment.orderId, state })
  paid(payment: Payment, ctx: Context): void {
    const { order, payment: earlier } = ctx.state.get();
    if (earlier) ctx.emit('refunds', earlier);
    this.match({ order, payment }, ctx);
  }

  giveUp(_timer: FiredTimer, ctx: Context): void {
    const { order, payment } = ctx.state.get();
    if (order) ctx.emit('changes', { id: order.id, status: 'cancelled' });
    if (payment) ctx.emit('refunds', payment);
    ctx.state.clear();
  }

  private match({ order, payment }: Halves, ctx: Context): void {
    if (!order || !payment) {
      ctx.state.set({ order, payment });
      return ctx.timers.set('alone', ctx.now() + settings.patience);
    }
    for (const sink of ['paid', 'sales'] as const)
      ctx.emit(sink, { ...order, paidAt: payment.paidAt });
    ctx.state.clear();
    ctx.timers.cancel('alone');
  }
}
