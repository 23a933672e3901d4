"""The orders in which blocks, matrices or columns take their turns."""

from frugal_opt.numerics import randomness


def ring(count: int, order: str, *seeds: int) -> list[int]:
    """`order` is a value of `block_order`. Only a random one reads the seeds."""
    if order == "random":
        return randomness.permutation(count, *seeds).tolist()
    if order == "mirror":
        return [count - 1 - index // 2 if index % 2 else index // 2 for index in range(count)]
    return sorted(range(count), reverse=order == "descending")
