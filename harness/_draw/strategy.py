"""Draws cases with Hypothesis. Nothing here knows an operation or a fault by name."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

import hypothesis
from hypothesis import strategies as st

from harness._case import Call, Case, Option, Shape
from harness._draw.catalog import Collective
from harness._render.builder import render
from harness._render.choices import Inapplicable, Picker
from harness._render.program import Program
from harness._traits import option_trait

T = TypeVar("T")

# Past ten examples Hypothesis mostly mutates earlier ones, and nearly half come out as duplicates.
_BATCH = 10

_SIZES = (2, 2, 2, 2, 3, 3, 3, 4, 5, 1, 1, 1)
_PAST_VECTOR_WIDTHS = (17, 33, 67, 131)
_PAST_CHUNK_SIZES = (70_001, 300_007, 700_001)


@dataclass(frozen=True)
class Space:
    """What one pytest item searches."""

    catalog: Mapping[str, Collective]
    op: str
    world_size: int
    dtypes: Sequence[str]
    companions: Sequence[str]  # operations that may come earlier in the same program
    runnable: Callable[[str], bool]  # whether the backend can run a trait at all


def draw_programs(space: Space, count: int, seed: str) -> list[Program]:
    """Up to `count` distinct programs; always the same for one seed."""
    drawn: dict[str, Program] = {}

    @hypothesis.settings(
        max_examples=_BATCH,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(programs(space))
    def collect(program: Program) -> None:
        drawn.setdefault(program.id, program)

    for batch in range(count):
        digest = hashlib.sha256(f"{seed} {batch}".encode()).digest()
        hypothesis.seed(int.from_bytes(digest[:8], "big"))(collect)()
        if len(drawn) >= count:
            break
    return list(drawn.values())[:count]


@st.composite
def programs(draw: st.DrawFn, space: Space) -> Program:
    dice = _Dice(draw)
    # Swarm testing: sparse cases get past loud faults, and dense ones find interactions.
    density = dice.one_of((0.4, 0.7, 1.0, 1.0, 1.4))
    calls = [Call(space.op, _shape(dice))]
    twins = set()
    if space.companions and dice.chance(0.35):
        for _ in range(dice.one_of((1, 1, 1, 2, 3))):
            # Compilers merge, reorder and fuse calls that look alike, so repeat one often.
            if calls[0].op in space.companions and dice.chance(0.55):
                twins.add(len(calls))
                calls.insert(0, calls[0])
            else:
                shape = calls[0].shape if dice.chance(0.7) else _shape(dice)
                calls.insert(0, Call(dice.one_of(space.companions), shape))
    twins = {len(calls) - position for position in twins}
    dtype = dice.one_of(space.dtypes) if dice.chance(0.65) else space.dtypes[0]
    picked: dict[tuple[int | None, str], Option] = {}

    def picker(index: int | None) -> Picker:
        def pick(name: str, alternatives: Sequence[Option], chance: float) -> Option:
            others = [value for value in alternatives[1:] if space.runnable(option_trait(name, value))]
            twin = picked.get((index - 1, name)) if index in twins and index else None
            if twin is not None and dice.chance(0.92):
                value = twin
            else:
                value = dice.one_of(others) if others and dice.chance(chance * density) else alternatives[0]
            picked[index, name] = value
            return value

        return pick

    case = Case(tuple(calls), space.world_size, dtype, seed=dice.one_of(range(50)))
    try:
        return render(case, space.catalog, picker)
    except Inapplicable:
        hypothesis.reject()


class _Dice:
    """Every draw is an index below 100: Hypothesis mixes larger constants from loaded modules into its
    integers, which would make a seed's cases depend on what else is imported."""

    def __init__(self, draw: st.DrawFn) -> None:
        self._draw = draw

    def one_of(self, items: Sequence[T]) -> T:
        return items[self._draw(_index(len(items)))]

    def chance(self, probability: float) -> bool:
        return self._draw(_index(50)) >= 50 * (1 - min(probability, 0.95))


@cache
def _index(count: int) -> st.SearchStrategy[int]:
    return st.sampled_from(range(count))


def _shape(dice: _Dice) -> Shape:
    sizes = [dice.one_of(_SIZES) for _ in range(dice.one_of((1, 1, 1, 2, 2, 2, 2, 2, 3, 3, 4, 4, 4, 0)))]
    if len(sizes) == 4:
        sizes = [min(size, 3) for size in sizes]
    if sizes and dice.chance(0.22):
        at = dice.one_of(range(len(sizes)))
        sizes[at] = dice.one_of((0, 0, 0, *_PAST_VECTOR_WIDTHS))
        if len(sizes) <= 2 and dice.chance(0.12):
            sizes = [min(size, 2) for size in sizes]
            sizes[at] = dice.one_of(_PAST_CHUNK_SIZES)
    return tuple(sizes)
