"""This family's programs, as a Hypothesis strategy. Nothing here knows an operation or a fault by name."""

from collections.abc import Sequence
from math import prod
from typing import Any, TypeVar

import torch
from hypothesis import strategies as st

from harness._families.base import Space, only_applicable
from harness._families.chance import happens, one_of
from harness._families.collective.build import Built, Catalog, build
from harness._families.collective.case import Call, Case
from harness._families.collective.options import Option, Picker
from harness._program.nodes import Shape, Value
from harness._program.traits import option_trait
from harness._weights import AIM, DEGENERATE, DENSITIES, LARGE, ORDINARY, OTHER_DTYPE, RARE, REPEATED

V = TypeVar("V", bound=Value)

MOST_ELEMENTS = 3_000_000  # in all ranks' gathered results, which the oracle holds at once
PAST_VECTOR_WIDTHS = (17, 33, 67, 131)
_PAST_CHUNK_SIZES = (70_001, 300_007, 700_001)
_SMALL_SIZES = (2, 3, 4, 5, 1)
_DIMENSIONS = (1, 2, 3, 4)
_EDGES = {"large": LARGE, "scalar": DEGENERATE, "empty": DEGENERATE, "past_vector": RARE}


@st.composite
def programs(draw: st.DrawFn, catalog: Catalog, space: Space) -> Built:
    """Calls in one dtype, with some of the options that they turn out to offer."""
    density = one_of(draw, DENSITIES)
    calls = _calls(draw, space, density)
    dtype = _value(draw, space, Option("dtype", tuple(space.dtypes), OTHER_DTYPE), 1.0)
    shapes = within_memory([call.shape for call in calls], space.world_size, getattr(torch, dtype).itemsize)
    case = Case(tuple(calls), space.world_size, dtype, seed=one_of(draw, range(50))).with_shapes(shapes)
    picked: dict[tuple[int | None, str], Value] = {}

    def picker(at: int | None) -> Picker:
        def pick(option: Option[Any]) -> Value:
            twin = picked.get((at - 1, option.name)) if at and calls[at] is calls[at - 1] else None
            picked[at, option.name] = _value(draw, space, option, density) if twin is None else twin
            return picked[at, option.name]

        return pick

    with only_applicable():
        return build(case, catalog, picker)


def _calls(draw: st.DrawFn, space: Space, density: float) -> list[Call]:
    """The space's operation, at times after up to three other calls. A twin of the next is the very same object."""
    calls = [Call(space.op, _block(draw, space))]
    wanted = any(trait.startswith(("several_calls", "source=")) for trait in space.wanted)
    if space.companions and happens(draw, ORDINARY * (1 if wanted else density)):
        for _ in range(one_of(draw, (1, 1, 2, 3))):
            if calls[0].op in space.companions and happens(draw, REPEATED):
                calls.insert(0, calls[0])
            else:
                shape = calls[0].shape if happens(draw, REPEATED) else _block(draw, space)
                calls.insert(0, Call(one_of(draw, tuple(space.companions)), shape))
    return calls


def _block(draw: st.DrawFn, space: Space) -> Shape:
    """Mostly tiny, or else of a size at which kernels and backends change their path."""
    edge = next((e for e, chance in _EDGES.items() if happens(draw, max(chance, RARE * (e in space.wanted)))), "")
    if edge == "scalar":
        return ()
    if edge == "large":
        size = min(one_of(draw, _PAST_CHUNK_SIZES), MOST_ELEMENTS // space.world_size**2 | 1)
        return one_of(draw, ((size,), (1, size), (2, size // 2), (size // 2, 2)))
    wanted = tuple(count for count in _DIMENSIONS if f"ndim={count}" in space.wanted)
    dimensions = one_of(draw, wanted if wanted and happens(draw, AIM) else _DIMENSIONS)
    sizes = [one_of(draw, _SMALL_SIZES) for _ in range(dimensions)]
    if edge:
        sizes[one_of(draw, range(dimensions))] = 0 if edge == "empty" else one_of(draw, PAST_VECTOR_WIDTHS)
    return tuple(sizes)


def _value(draw: st.DrawFn, space: Space, option: Option[V], density: float) -> V:
    """One that coverage lacks, or any other, or the default."""
    traits = {value: option_trait(option.name, value) for value in option.values[1:]}
    others = tuple(value for value, trait in traits.items() if space.runnable(trait))
    if (wanted := tuple(value for value in others if traits[value] in space.wanted)) and happens(draw, AIM):
        return one_of(draw, wanted)
    return one_of(draw, others) if others and happens(draw, option.chance * density) else option.values[0]


def within_memory(shapes: Sequence[Shape], world_size: int, itemsize: int) -> list[Shape]:
    """Several large blocks, or wide elements, get the room of one float32 block. Shrinking holds many copies."""
    excess = sum(map(prod, shapes)) * world_size**2 * max(1, itemsize / 4) / MOST_ELEMENTS
    if excess <= 1:
        return list(shapes)
    return [tuple(int(size / excess) | 1 if size > PAST_VECTOR_WIDTHS[-1] else size for size in s) for s in shapes]
