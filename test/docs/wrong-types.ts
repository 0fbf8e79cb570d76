// Compiled by docs.spec.ts. Each marked line must fail to compile.
import {
  type ClosedWindow,
  RmqStreamModule,
  type StreamContext,
  StreamHandler,
} from 'nestjs-rmq-stream';

type Sale = { shop: string };
const key = (sale: Sale) => sale.shop;

export class Right {
  @StreamHandler({
    source: 'in',
    key: (sale: { till: number }) => sale.till,
    state: { initial: 0 },
  })
  wider(sale: Sale & { till: number }, ctx: StreamContext<number>) {
    return [sale.shop, ctx.state.get()];
  }
}

export class Wrong {
  // @ts-expect-error the value is a Sale
  @StreamHandler({ source: 'in', key })
  value(text: string) {
    return text;
  }

  // @ts-expect-error the state is a number
  @StreamHandler({ source: 'in', key, state: { initial: 0 } })
  state(_: Sale, ctx: StreamContext<string>) {
    return ctx.key;
  }

  // @ts-expect-error the output is a number
  @StreamHandler<Sale, never, number>({ source: 'in', sink: 'out' })
  output(sale: Sale) {
    return sale.shop;
  }

  // @ts-expect-error a batch is an array
  @StreamHandler({ source: 'in', key, batch: { size: 2 } })
  batch(sale: Sale) {
    return [sale];
  }

  // @ts-expect-error the aggregate is a number
  @StreamHandler({ source: 'in', window: { size: 1, initial: 0, add: (sum: number) => sum + 1 } })
  window(window: ClosedWindow<string>) {
    return window.value;
  }

  emit(ctx: StreamContext<never, { totals: number }>) {
    // @ts-expect-error that sink takes numbers
    ctx.emit('totals', 'one');
  }
}

// @ts-expect-error there is no such guarantee
RmqStreamModule.forRoot({ sources: { in: { guarantee: 'once' } } });
