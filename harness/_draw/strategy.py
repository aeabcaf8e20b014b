"""Draws cases with Hypothesis. Nothing here knows an operation or a fault by name."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, islice

import hypothesis
import torch
from hypothesis import strategies as st

from harness._case import Call, Case, Option
from harness._catalog import Collective
from harness._draw.dice import Dice, Tried
from harness._draw.shapes import draw_shape, within_memory
from harness._render.builder import render
from harness._render.choices import Inapplicable, Picker
from harness._render.program import Program
from harness._traits import option_trait

# Past ten examples Hypothesis mostly mutates earlier ones, and nearly half come out as duplicates.
_BATCH = 10
_MOST_BARREN_BATCHES = 5


@dataclass(frozen=True)
class Space:
    """What one pytest item searches."""

    catalog: Mapping[str, Collective]
    op: str
    world_size: int
    dtypes: Sequence[str]
    companions: Sequence[str]  # operations that may come earlier in the same program
    runnable: Callable[[str], bool]  # whether the backend can run a trait at all


def draw_programs(space: Space, number: int, seed: str) -> list[Program]:
    return list(islice(stream(space, seed), number))


def stream(space: Space, seed: str) -> Iterator[Program]:
    """Distinct programs, always the same for one seed. It ends when the space seems to be used up."""
    tried, seen, barren = Tried(), set[str](), 0
    batch: list[tuple[Program | None, Dice]] = []

    @hypothesis.settings(
        max_examples=_BATCH,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(_programs(space, tried))
    def collect(drawn: tuple[Program | None, Dice]) -> None:
        batch.append(drawn)

    for number in count():
        digest = hashlib.sha256(f"{seed} {number}".encode()).digest()
        hypothesis.seed(int.from_bytes(digest[:8], "big"))(collect)()
        barren += 1
        while batch:
            program, dice = batch.pop(0)
            tried.update(dice.made)  # between batches only: within one, Hypothesis wants draws to repeat
            if program and program.id not in seen:
                seen.add(program.id)
                barren = 0
                yield program
        if barren == _MOST_BARREN_BATCHES:
            return


@st.composite
def _programs(draw: st.DrawFn, space: Space, tried: Tried) -> tuple[Program | None, Dice]:
    dice = Dice(draw, tried)
    # Swarm testing: sparse cases get past loud faults, and dense ones find interactions.
    density = dice.one_of((0.4, 0.7, 1.0, 1.0, 1.4))
    calls, twins = _calls(dice, space)
    dtype = dice.maybe("dtype", space.dtypes, 0.7) or space.dtypes[0]
    shapes = within_memory([call.shape for call in calls], space.world_size, getattr(torch, dtype).itemsize)
    calls = [Call(call.op, shape) for call, shape in zip(calls, shapes, strict=True)]
    picked: dict[tuple[int | None, str], Option] = {}

    def picker(index: int | None) -> Picker:
        def pick(name: str, alternatives: Sequence[Option], chance: float) -> Option:
            others = [value for value in alternatives[1:] if space.runnable(option_trait(name, value))]
            value = picked.get((index - 1, name)) if index in twins and index else None
            if value is None or not dice.chance(0.92):
                own = index in (None, len(calls) - 1)
                value = dice.maybe(name, others, chance * density) if own else _at_random(others, chance * density)
            picked[index, name] = alternatives[0] if value is None else value
            return picked[index, name]

        return pick

    def _at_random(others: Sequence[Option], chance: float) -> Option | None:
        return dice.one_of(others) if others and dice.chance(chance) else None

    case = Case(tuple(calls), space.world_size, dtype, seed=dice.one_of(range(50)))
    try:
        return render(case, space.catalog, picker), dice
    except Inapplicable:
        return None, dice  # its choices count as tried, or one that never applies would be drawn for ever


def _calls(dice: Dice, space: Space) -> tuple[list[Call], set[int]]:
    """The calls, and the indices of those that repeat the one before."""
    calls = [Call(space.op, draw_shape(dice, space.world_size))]
    twins = set()
    if space.companions and dice.chance(0.35):
        for _ in range(dice.one_of((1, 1, 1, 2, 3))):
            # Compilers merge, reorder and fuse calls that look alike, so repeat one often.
            if calls[0].op in space.companions and dice.chance(0.55):
                twins.add(len(calls))
                calls.insert(0, calls[0])
            else:
                shape = calls[0].shape if dice.chance(0.7) else draw_shape(dice, space.world_size)
                calls.insert(0, Call(dice.one_of(space.companions), shape))
    return calls, {len(calls) - position for position in twins}
