import js from '@eslint/js';
import globals from 'globals';
import ts from 'typescript-eslint';

/** The library's folders. Each may import only from rows below its own. */
const LAYERS = [
  ['testing', 'cli', 'dashboard'],
  ['nest'],
  ['admin'],
  ['runtime'],
  ['input'],
  ['processing'],
  ['output'],
  ['checkpoint'],
  ['dead-letters', 'state'],
  ['topology'],
  ['rabbitmq', 'stores', 'codecs', 'telemetry'],
  ['options'],
  ['core'],
];

/** Packages that only some folders may import. Types may be named anywhere. */
const OWNERS = {
  '@nestjs/*': ['nest', 'testing', 'dashboard'],
  amqplib: ['rabbitmq'],
  pg: ['stores'],
  'classic-level': ['stores'],
};

const layerRules = LAYERS.flatMap((row, index) =>
  row.map((folder) => ({
    files: [`libs/rmq-stream/src/${folder}/**/*.ts`],
    rules: {
      '@typescript-eslint/no-restricted-imports': [
        'error',
        {
          patterns: [
            ...LAYERS.slice(0, index + 1)
              .flat()
              .filter((other) => other !== folder)
              .map((other) => ({ regex: `^(\\.\\./)+${other}/`, message: 'Imports point down.' })),
            ...Object.entries(OWNERS)
              .filter(([, owners]) => !owners.includes(folder))
              .map(([name, owners]) => ({
                group: [name],
                allowTypeImports: true,
                message: `Only ${owners.join(' and ')} may use it.`,
              })),
          ],
        },
      ],
    },
  })),
);

export default ts.config(
  { ignores: ['dist', 'build', '.servers', '**/node_modules'] },
  js.configs.recommended,
  ...ts.configs.recommended,
  { languageOptions: { globals: globals.node } },
  {
    files: ['libs/*/src/**/*.ts', 'libs/*/page/*.{ts,tsx}', 'apps/*/src/**/*.ts'],
    extends: ts.configs.recommendedTypeChecked,
    languageOptions: { parserOptions: { projectService: true } },
    rules: {
      '@typescript-eslint/explicit-function-return-type': ['error', { allowExpressions: true }],
    },
  },
  {
    files: ['test/**', 'apps/*/test/**'],
    languageOptions: { globals: globals.jest },
    rules: { '@typescript-eslint/no-explicit-any': 'off' },
  },
  ...layerRules,
);
