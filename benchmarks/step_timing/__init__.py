"""The parameters and optimizers that the benchmarks measure, and the timing of their steps."""
