"""Studies are generators. Each yields the runs that it needs next, and goes on once their results are there."""

import math
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

from benchmarks.sweeps.runs import Results, Run, key_of

Found = TypeVar("Found")
Runs = TypeVar("Runs", bound=Sequence[Any])
Study = Generator[Sequence[Any], None, Found]


def rate(step: int) -> float:
    """The ladder of rates: 0.001 at step 0, and three times as much every two steps."""
    return float(f"{1e-3 * 3 ** (step / 2):.2g}")


def step_of(lr: float) -> int:
    return round(2 * math.log(lr / 1e-3, 3))


def advance(study: Study[Found], results: Results) -> tuple[list[Any], Found | None]:
    """Replays a study as far as the results go. Gives the runs that it waits for, or else what it found."""
    try:
        while True:
            if missing := [run for run in next(study) if key_of(run) not in results.records]:
                return missing, None
    except StopIteration as end:
        return [], end.value


def all_of(groups: dict[str, Runs]) -> Study[dict[str, Runs]]:
    """Runs that need no search, by their label."""
    yield [run for runs in groups.values() for run in runs]
    return groups


def together(*studies: Study[Any], results: Results) -> Study[list[Any]]:
    """Studies that do not wait for one another."""
    advanced = [advance(study, results) for study in studies]
    if missing := [run for runs, _ in advanced for run in runs]:
        yield missing
        raise RuntimeError("A study is replayed from its start once it has had to wait.")
    return [found for _, found in advanced]


def walk(runs_at: Callable[..., list[Any]], loss: Callable[[Any], float], *start: int) -> Study[tuple[int, ...]]:
    """Moves over a ladder, one rate at a time, to a point whose runs no neighbour's beat."""
    point = start
    while True:
        moves = [(*point[:axis], point[axis] + by, *point[axis + 1 :]) for axis in range(len(point)) for by in (-1, 1)]
        yield [run for each in (point, *moves) for run in runs_at(*each)]
        best = min((point, *moves), key=lambda each: sum(map(loss, runs_at(*each))))
        if best == point:
            return point
        point = best


def descend(results: Results, run_at: Callable[..., Run], *start: int) -> Study[tuple[int, ...]]:
    return walk(lambda *point: [run_at(*point)], results.perplexity, *start)


def grid(results: Results, run_at: Callable[[int], Run], start: int, size: int) -> Study[list[Run]]:
    """An odd number of neighbouring rates, with the best in the middle."""
    while True:
        (centre,) = yield from descend(results, run_at, start)
        steps = range(centre - size // 2, centre + size // 2 + 1)
        yield [run_at(step) for step in steps]
        start = min((centre, *steps), key=lambda step: results.perplexity(run_at(step)))
        if start == centre:
            return [run_at(step) for step in steps]
