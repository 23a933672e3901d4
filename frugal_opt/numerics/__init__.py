"""Arithmetic that knows nothing of optimizers."""
