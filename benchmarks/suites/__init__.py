"""The benchmark suites. See `benchmarks.runner.Suite` for what each provides."""
