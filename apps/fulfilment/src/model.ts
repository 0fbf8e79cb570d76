import { Column, Entity, PrimaryColumn } from 'typeorm';

@Entity('orders')
export class Order {
  @PrimaryColumn('text') id!: string;
  @Column('text') shop!: string;
  @Column('text') customer!: string;
  @Column('int') cents!: number;
  @Column('text', { default: 'placed' }) status!: 'placed' | 'cancelled' | 'booked';
  @Column('text', { nullable: true }) tracking?: string;
}

export type PlacedOrder = Pick<Order, 'id' | 'shop' | 'customer' | 'cents'>;

export interface Payment {
  orderId: string;
  /** ISO 8601. */
  paidAt: string;
}

export interface Customer {
  id: string;
  address: string;
}

export type PaidOrder = PlacedOrder & Pick<Payment, 'paidAt'>;

export type StatusChange = Pick<Order, 'id' | 'status' | 'tracking'>;
