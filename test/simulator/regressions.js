/** Scenarios with which the simulator has found a fault, shrunk. They are data, so they outlast changes to what a seed draws. */
export const REGRESSIONS = {};
