const isLongRun = process.env.CHAOS === 'long';

const sharedConfig = {
  roots: ['<rootDir>/test', '<rootDir>/apps', '<rootDir>/libs'],
  modulePathIgnorePatterns: ['<rootDir>/test/(bench|package)/'],
  extensionsToTreatAsEsm: ['.ts'],
  transform: {
    '\\.ts$': [
      '@swc/jest',
      {
        jsc: {
          target: 'es2022',
          parser: { syntax: 'typescript', decorators: true },
          transform: {
            legacyDecorator: true,
            decoratorMetadata: true,
            useDefineForClassFields: false,
          },
        },
      },
    ],
  },
  moduleNameMapper: {
    '^nestjs-rmq-stream$': '<rootDir>/libs/rmq-stream/src/index.ts',
    '^nestjs-rmq-stream/(postgres|testing|dashboard)$': '<rootDir>/libs/rmq-stream/src/$1',
    '^\\./page\\.js$': '<rootDir>/dist/esm/dashboard/page.js',
    // The simulator's workers run the built library. What a spec imports of the simulator gets the source.
    '^\\.\\./\\.\\./dist/esm/(.*)\\.js$': '<rootDir>/libs/rmq-stream/src/$1',
    // Fastify's own copy is an ES module that it requires, which Jest allows only from Node 24.9.
    '^path-to-regexp$': '<rootDir>/node_modules/path-to-regexp',
    '^(\\.\\.?/.*)\\.js$': '$1',
  },
  testEnvironment: './test/support/environment.js',
};

/**
 * The specs, grouped by what they need. Jest runs a project's `globalSetup` only if it runs one of
 * that project's specs. A spec belongs to the first project whose `pathPattern` matches its path.
 */
const PROJECTS = [
  { name: 'samples', pathPattern: 'test/e2e/samples', setup: 'samples' },
  { name: 'faults', pathPattern: 'test/(faults/|compat/|e2e/stream-protocol)', setup: 'faults' },
  { name: 'e2e', pathPattern: 'test/(e2e|browser|clients)/', setup: 'e2e' },
  { name: 'conformance', pathPattern: 'test/conformance/(?!embedded-)', setup: 'servers' },
  { name: 'built', pathPattern: '(test/docs|test/simulator|apps)/', setup: 'library' },
  { name: 'in-process', pathPattern: 'test/' },
];

function toProjectConfig({ name, pathPattern, setup }, index) {
  const earlierPatterns = PROJECTS.slice(0, index).map((project) => project.pathPattern);
  return {
    ...sharedConfig,
    displayName: name,
    testMatch: ['**/*.(spec|test).ts'],
    testPathIgnorePatterns: [
      `<rootDir>/(?!${pathPattern})`,
      ...earlierPatterns.map((pattern) => `<rootDir>/${pattern}`),
    ],
    globalSetup: setup && `./test/support/setup/${setup}.js`,
  };
}

export default {
  projects: PROJECTS.map(toProjectConfig),
  globalTeardown: './test/support/setup/teardown.js',
  // Most tests wait for brokers and apps, and the long faults need every core.
  maxWorkers: isLongRun ? 1 : 3,
  workerIdleMemoryLimit: '1GB',
  testTimeout: isLongRun ? 3_600_000 : 600_000,
};
