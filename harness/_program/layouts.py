"""Memory layouts, as strides and an offset into a storage twice the tensor's size.

The spare storage is checked too, and keeps a backend that ignores strides from corrupting the heap.
"""

from collections.abc import Sequence
from math import prod
from typing import get_args

from harness._program.nodes import Layout, Shape


def layouts_for(shapes: Sequence[Shape], *, expanded: bool) -> list[Layout]:
    """The layouts that differ from the contiguous one for at least one of these shapes."""
    names = [name for name in get_args(Layout) if expanded or name != "expanded"]
    return ["contiguous", *(name for name in names if any(place(shape, name)[0] for shape in set(shapes)))]


def place(shape: Shape, layout: Layout) -> tuple[Shape | None, int]:
    """Strides and storage offset. The strides are None where the layout changes nothing."""
    if layout == "contiguous" or prod(shape) == 0:
        return None, 0
    dims = range(len(shape))
    dense = _dense(shape, dims)
    if layout == "offset":
        return dense, 3
    strides = dense
    if layout == "transposed":
        strides = _dense(shape, dims[::-1])
    elif layout == "stepped":
        strides = tuple(2 * stride for stride in dense)
    elif layout == "expanded" and shape:
        strides = (0, *dense[1:])
    elif layout == "channels_last" and len(shape) == 4:
        strides = _dense(shape, (0, 2, 3, 1))
    differs = any(a != b and size > 1 for a, b, size in zip(strides, dense, shape, strict=True))
    return (strides if differs else None), 0


def _dense(shape: Shape, outermost_first: Sequence[int]) -> Shape:
    strides, step = [0] * len(shape), 1
    for dim in reversed(outermost_first):
        strides[dim] = step
        step *= shape[dim]
    return tuple(strides)
