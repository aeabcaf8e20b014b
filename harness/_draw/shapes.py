"""The shapes of blocks: mostly tiny, with the sizes at which kernels and backends change their path."""

from collections.abc import Sequence
from math import prod
from random import Random

from harness._case import Shape
from harness._draw.dice import Dice

_SIZES = (2, 2, 2, 2, 3, 3, 3, 4, 5, 1, 1, 1)
_DIMENSIONS = (1, 1, 1, 2, 2, 2, 2, 2, 3, 3, 4, 4, 4, 0)
_PAST_VECTOR_WIDTHS = (17, 33, 67, 131)
_PAST_CHUNK_SIZES = (70_001, 70_001, 70_001, 70_001, 300_007, 700_001)
_MOST_ELEMENTS = 3_000_000  # in all ranks' gathered results, which the oracle holds at once


def draw_shape(dice: Dice, world_size: int) -> Shape:
    if dice.chance(0.02):
        size = dice.one_of(_large_sizes(world_size))
        return dice.one_of([(size,), (size,), (1, size), (2, size // 2), (size // 2, 2)])
    # Not always, or the last untried number would fill a whole batch.
    dimensions = dice.untried_first("dimensions", _DIMENSIONS) if dice.chance(0.4) else dice.one_of(_DIMENSIONS)
    sizes = [dice.one_of(_SIZES) for _ in range(dimensions)]
    if len(sizes) == 4:
        sizes = [min(size, 3) for size in sizes]
    if sizes and (edge := dice.maybe("edge", ["long", "empty"], 0.2)):
        sizes[dice.one_of(range(len(sizes)))] = dice.one_of(_PAST_VECTOR_WIDTHS) if edge == "long" else 0
    return tuple(sizes)


def within_memory(shapes: Sequence[Shape], world_size: int, itemsize: int) -> list[Shape]:
    """Several large blocks, or wide elements, get the room of one float32 block. Shrinking holds many copies."""
    excess = sum(map(prod, shapes)) * world_size**2 * max(1, itemsize / 4) / _MOST_ELEMENTS
    if excess <= 1:
        return list(shapes)
    return [tuple(int(size / excess) | 1 if size > _PAST_VECTOR_WIDTHS[-1] else size for size in s) for s in shapes]


def other_sizes(shapes: Sequence[Shape], world_size: int, random: Random) -> list[Shape]:
    """Sizes that were equal stay equal, and 0 and 1 stay: a graph for dynamic shapes assumes both."""
    old = sorted({size for shape in shapes for size in shape if size > 1})
    if not old:
        return list(shapes)
    most = max(sum(size > 1 for size in shape) for shape in shapes)
    top = max(len(old) + 3, {1: 140, 2: 40, 3: 12}.get(most, 7))
    new = dict(zip(old, random.sample(range(2, top + 1), len(old)), strict=True))
    resized = [tuple(new.get(size, size) for size in shape) for shape in shapes]
    return resized if max(map(prod, resized)) * world_size**2 <= _MOST_ELEMENTS else list(shapes)


def _large_sizes(world_size: int) -> list[int]:
    return [size for size in _PAST_CHUNK_SIZES if size * world_size**2 <= _MOST_ELEMENTS] or (
        [_MOST_ELEMENTS // world_size**2 | 1]
    )
