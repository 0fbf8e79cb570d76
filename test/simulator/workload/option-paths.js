import {
  connectionSchema,
  handlerSchema,
  moduleSchema,
  postgresSchema,
  sinkSchema,
  sourceSchema,
} from '../library.js';

/** The first segment of an option's path, and the schema of the rest. */
const SCHEMAS = {
  module: moduleSchema,
  connection: connectionSchema,
  source: sourceSchema,
  sink: sinkSchema,
  handler: handlerSchema,
  postgres: postgresSchema,
};
/** These contain the schemas above. */
const CONTAINER_PATHS = ['module.connection', 'module.sources', 'module.sinks'];

/** Returns the schemas that `schema` wraps or chooses between, or `schema` itself. */
function unwrapSchema(schema) {
  const { innerType, options, element, in: input } = schema.def;
  const children = options ?? [innerType ?? element ?? input].filter(Boolean);
  return children.length > 0 ? children.flatMap(unwrapSchema) : [schema];
}

function collectOptions(path, schema) {
  const alternatives = unwrapSchema(schema);
  const fields = alternatives.flatMap(({ def }) => Object.entries(def.shape ?? {}));
  if (CONTAINER_PATHS.includes(path)) {
    return [];
  }
  if (fields.length > 0) {
    return fields.flatMap(([name, field]) => collectOptions(`${path}.${name}`, field));
  }
  return [[path, alternatives.flatMap(({ def }) => Object.values(def.entries ?? {}))]];
}

/** Every option of the library's schemas by path, such as 'handler.retry.attempts', with the values of its enum. */
export const SCHEMA_OPTIONS = new Map(
  Object.entries(SCHEMAS).flatMap(([name, schema]) => collectOptions(name, schema)),
);
