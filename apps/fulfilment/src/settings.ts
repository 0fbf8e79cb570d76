const { env } = process;

export const settings = {
  rabbitmq: env.RABBITMQ_URL ?? 'amqp://localhost',
  database: env.DATABASE_URL ?? 'postgres://localhost/fulfilment',
  carrier: env.CARRIER_URL ?? 'http://localhost:4000',
  operatorPassword: env.OPERATOR_PASSWORD,
  /** Milliseconds that an order may stay unpaid. */
  patience: Number(env.PATIENCE ?? 15 * 60_000),
};
