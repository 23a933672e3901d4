"""The optimizers that the benchmarks measure, and the timing of their steps."""
