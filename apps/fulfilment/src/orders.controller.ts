import { BadRequestException, Body, Controller, Param, Put } from '@nestjs/common';
import { InjectSink, RmqSink, StreamHandler, type TransactionContext } from 'nestjs-rmq-stream';
import { DataSource, type EntityManager } from 'typeorm';
import { z } from 'zod';
import { Order, type PlacedOrder, type StatusChange } from './model.js';

const request = z.object({ shop: z.string(), customer: z.string(), cents: z.int32().positive() });

@Controller('orders')
export class OrdersController {
  constructor(
    private readonly dataSource: DataSource,
    @InjectSink('orders') private readonly placed: RmqSink<PlacedOrder>,
  ) {}

  /** The client chooses the ID, so it can safely ask again if it gets no answer. */
  @Put(':id')
  async place(@Param('id') id: string, @Body() body: unknown): Promise<void> {
    const { data, error } = request.safeParse(body);
    if (!data) throw new BadRequestException(z.prettifyError(error));
    const order = { id, ...data };
    await this.dataSource.transaction(async (tx) => {
      await tx.upsert(Order, order, ['id']);
      await this.placed.sendOnCommit(tx, order, { correlationId: id });
    });
  }

  @StreamHandler({ source: 'changes', transaction: true })
  async record(
    { id, ...change }: StatusChange,
    ctx: TransactionContext<EntityManager>,
  ): Promise<void> {
    await ctx.tx.update(Order, id, change);
  }
}
