"""Random choices as pure functions of (seed, parameter, step), so that replicas and resumed runs agree."""

import functools

import torch

_MASK = 2**64 - 1


def key_of(*numbers: int, key: int = 0) -> int:
    """A well-mixed 64-bit key, by SplitMix64's finaliser. `key` is the result for earlier numbers."""
    for number in numbers:
        key = (key + number + 0x9E3779B97F4A7C15) & _MASK
        key = ((key ^ (key >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
        key = ((key ^ (key >> 27)) * 0x94D049BB133111EB) & _MASK
        key ^= key >> 31
    return key


@functools.cache
def parameter_key(seed: int, index: int) -> int:
    return key_of(seed, index)


def generator(*numbers: int) -> torch.Generator:
    """A private CPU generator: its draws are the same whichever device the parameter is on."""
    return torch.Generator(device="cpu").manual_seed(key_of(*numbers))


def permutation(size: int, *numbers: int) -> torch.Tensor:
    return torch.randperm(size, generator=generator(*numbers), device="cpu")
