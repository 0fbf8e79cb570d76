// What the contenders that write through TypeORM share.
import { DataSource, EntitySchema } from 'typeorm';

export const Invoice = new EntitySchema({
  name: 'Invoice',
  tableName: 'invoices',
  columns: { id: { type: 'int', primary: true, generated: true }, n: { type: 'int' } },
});

export async function openDataSource(url) {
  const dataSource = await new DataSource({
    type: 'postgres',
    url,
    entities: [Invoice],
  }).initialize();
  await dataSource.query(
    'DROP TABLE IF EXISTS invoices, inbox; CREATE TABLE invoices (id serial PRIMARY KEY, n int); CREATE TABLE inbox (id text PRIMARY KEY)',
  );
  return dataSource;
}

export async function bill(manager, value) {
  const { id } = await manager.save(Invoice, { n: value.n });
  return Object.assign(value, { invoice: id });
}

/** One multi-row insert. */
export async function billAll(manager, values) {
  const { identifiers } = await manager.insert(
    Invoice,
    values.map(({ n }) => ({ n })),
  );
  return values.map((value, index) => Object.assign(value, { invoice: identifiers[index].id }));
}
