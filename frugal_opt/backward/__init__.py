"""Steps during the backward pass."""
