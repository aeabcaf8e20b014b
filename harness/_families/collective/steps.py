"""The local computation around a call: what feeds it, and what consumes its result."""

from math import prod

import torch

from harness._families.collective.builder import Builder
from harness._families.collective.options import Choices, Local, Option, View
from harness._program.emit import GRAPH_BREAK
from harness._program.nodes import Ranks, Shape
from harness._program.state import overlaps
from harness._program.values import kind

_VIEWS: dict[View, str] = {"transposed": "{}.transpose(0, -1)", "stepped": "{}[..., ::2]", "offset": "{}[1:]"}
_EXPRESSIONS: dict[Local, str] = {
    "copy": "{x}.clone()",
    "negate": "{x}.logical_not()",
    "add": "{x} + {other}",
    "scale": "{x} * 2",
    "cast": "({x}.to(torch.float64) + 1).to(torch.{dtype})",
    "in_place": "{x}.add_(1)",
    "matmul": "{x} @ {other}",
    "custom_op": "opaque({x})",
    "graph_break": "{x}.clone()",
}
_ARITHMETIC: tuple[Local, ...] = ("add", "scale", "cast", "in_place", "matmul")


def views(option: Option[View], shapes: set[Shape]) -> Option[View]:
    """`shapes` are the tensor's, on all its ranks."""
    shape, *others = shapes
    return option.among(["none"]) if others or prod(shape) < 2 else option.where(transposed=len(shape) > 1)


def shape_before_view(shape: Shape, view: View) -> Shape:
    if view == "transposed":
        return (shape[-1], *shape[1:-1], shape[0])
    if view == "stepped":
        return (*shape[:-1], 2 * shape[-1])
    return (shape[0] + 1, *shape[1:]) if view == "offset" else shape


def apply_view(builder: Builder, name: str, view: View, ranks: Ranks) -> str:
    return name if view == "none" else builder.step("view", "view", _VIEWS[view].format(name), ranks)


def refit(builder: Builder, name: str, shape: Shape, ranks: Ranks) -> str:
    """Make an earlier tensor the shape that the next call needs."""
    have = builder.state.scopes[ranks[0]][name]
    if have.shape == shape:
        return name
    expression = f"{name}.flatten().repeat({-(-prod(shape) // have.numel())})[:{prod(shape)}].view({shape})"
    return builder.step("fitted", "fitted", expression, ranks, arithmetic=not builder.setting.wide)


def apply_step(builder: Builder, choices: Choices, option: Option[Local], name: str, ranks: Ranks) -> str:
    """Maybe add one step that keeps the shape and dtype."""
    setting, tensors, other = builder.setting, builder.state.tensors(name, ranks), "1"
    step = choices.take(_steps_for(builder, option, tensors))
    if step == "none":
        return name
    if step == "graph_break":
        builder.add(builder.statement(GRAPH_BREAK, ranks))
    elif step == "in_place":
        builder.add(*builder.waits(name, ranks))
    elif step == "add" and setting.reused:
        other = builder.constant("k", str(1 + setting.round), 1 + setting.round)
    elif step == "matmul":
        size, shape = len(setting.everyone), (tensors[0].shape[-1],) * 2
        fill = [(1, 0, 0, 1, 1, 0, 0)] * size
        other = builder.tensor("matrix", [shape] * size, ["contiguous"] * size, fill, watched=False)
    expression = _EXPRESSIONS[step].format(x=name, other=other, dtype=setting.dtype)
    return builder.step("t", step, expression, ranks, arithmetic=step in _ARITHMETIC)


def _steps_for(builder: Builder, option: Option[Local], tensors: list[torch.Tensor]) -> Option[Local]:
    setting = builder.setting
    values, differentiated = kind(setting.torch_dtype), setting.grad == "inputs"
    numeric = not setting.wide and values not in ("bool", "float8")
    # TF32 and reduced-precision accumulation are exact only for small operands.
    small = (t.dim() and 0 < t.shape[-1] <= 16 and t.numel() and t.abs().max() < 256 for t in tensors)
    return option.where(
        negate=values == "bool",
        add=numeric,
        scale=numeric,
        cast=numeric and values != "complex",
        in_place=numeric and not differentiated and not any(map(overlaps, tensors)),
        matmul=numeric and values == "float" and len({t.shape for t in tensors}) == 1 and all(small),
        custom_op=not differentiated,
    )
