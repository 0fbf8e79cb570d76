import { OPTION_DRAWS, UNDRAWN_OPTIONS } from './workload/option-draws.js';
import { SCHEMA_OPTIONS } from './workload/option-paths.js';
import { ACTIONS, createScenario } from './workload/scenario.js';

const scenarios = Array.from({ length: 300 }, (_, index) => createScenario(index + 1));
const listedPaths = OPTION_DRAWS.flatMap(({ choices }) => choices.flatMap(Object.keys));

test('each option of the schemas is either drawn or listed with a reason', () => {
  const paths = [...SCHEMA_OPTIONS.keys()];
  expect(paths).toContain('handler.retry.attempts');
  expect(paths.filter((path) => listedPaths.includes(path) === path in UNDRAWN_OPTIONS)).toEqual(
    [],
  );
});

test('each reason is for an option that exists', () => {
  expect(Object.keys(UNDRAWN_OPTIONS).filter((path) => !SCHEMA_OPTIONS.has(path))).toEqual([]);
});

test('each drawn option passes validation in some scenario', () => {
  const drawnPaths = scenarios.flatMap(({ options, actions }) => [
    ...Object.keys(options),
    ...actions.flatMap(({ changes = {} }) => Object.keys(changes)),
  ]);
  expect(new Set(drawnPaths)).toEqual(new Set(listedPaths));
});

test('each fault and operation occurs in some scenario', () => {
  const kinds = scenarios.flatMap(({ actions }) => actions.map(({ kind }) => kind));
  expect(new Set(kinds)).toEqual(new Set(Object.keys(ACTIONS)));
});
