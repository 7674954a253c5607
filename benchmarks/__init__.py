"""The simulator, attacks and the suites behind every figure in the docs."""
