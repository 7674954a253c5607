"""The demo, with the data split and the backdoor that the benchmarks share."""
