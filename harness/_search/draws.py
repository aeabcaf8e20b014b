"""Takes cases from a family's strategy, always the same ones for one seed."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count

import hypothesis
from hypothesis import strategies as st

from harness._backends.base import Backend
from harness._families.base import Space
from harness._families.subject import Subject

# Past ten examples Hypothesis mostly mutates earlier ones, and nearly half come out as duplicates.
_BATCH = 10
MOST_BARREN_BATCHES = 5  # in a row; then the space seems to be used up


def space_on(backend: Backend, op: str, world_size: int, companions: Sequence[str] = ()) -> Space:
    own = backend.at(world_size)
    return Space(op, world_size, own.dtypes, companions, lambda trait: not own.cannot_run({trait}))


def batch(strategy: st.SearchStrategy[Subject], seed: str, seen: set[str]) -> list[Subject]:
    """Cases whose ids are not in `seen`, to which it adds them."""
    drawn: dict[str, Subject] = {}

    @hypothesis.seed(int.from_bytes(hashlib.sha256(seed.encode()).digest()[:8], "big"))
    @hypothesis.settings(
        max_examples=_BATCH,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(strategy)
    def collect(subject: Subject) -> None:
        if subject.id not in seen:
            drawn[subject.id] = subject

    with suppress(hypothesis.errors.Unsatisfiable):
        collect()
    seen.update(drawn)
    return [drawn.pop(name) for name in list(drawn)]  # `collect` is in a cycle, and would keep their tensors


def stream(strategy: st.SearchStrategy[Subject], seed: str) -> Iterator[Subject]:
    seen, barren, numbers = set[str](), 0, count()
    while barren < MOST_BARREN_BATCHES:
        drawn = batch(strategy, f"{seed} {next(numbers)}", seen)
        barren = 0 if drawn else barren + 1
        yield from drawn
