"""The local computation around a collective: what feeds it, and what consumes its result."""

from math import prod

import torch

from harness._case import Shape
from harness._render.choices import Choices, Inapplicable
from harness._render.draft import Draft, Ranks, overlaps
from harness._render.layouts import CONTIGUOUS
from harness._render.values import kind

_VIEWS = {"transposed": "{}.transpose(0, -1)", "stepped": "{}[..., ::2]", "offset": "{}[1:]"}


def views_for(shape: Shape) -> list[str]:
    if not shape or prod(shape) < 2:
        return ["none"]
    return ["none", *(["transposed"] if len(shape) > 1 else []), "stepped", "offset"]


def shape_before_view(shape: Shape, view: str) -> Shape:
    if view == "transposed":
        return (shape[-1], *shape[1:-1], shape[0])
    if view == "stepped":
        return (*shape[:-1], 2 * shape[-1])
    return (shape[0] + 1, *shape[1:]) if view == "offset" else shape


def apply_view(draft: Draft, name: str, view: str, ranks: Ranks) -> str:
    return name if view == "none" else draft.compute("view", _VIEWS[view].format(name), ranks)


def refit(draft: Draft, name: str, shape: Shape, ranks: Ranks) -> str:
    """Make an earlier tensor the shape that the next collective needs."""
    have = draft.scopes[ranks[0]][name]
    if have.shape == shape:
        return name
    copies = -(-prod(shape) // have.numel())
    expression = f"{name}.flatten().repeat({copies})[:{prod(shape)}].view({shape})"
    return draft.compute("fitted", expression, ranks, arithmetic=not draft.wide)


def apply_step(draft: Draft, choices: Choices, option: str, name: str, ranks: Ranks) -> str:
    """Maybe add one step that keeps the shape and dtype."""
    steps = _steps_for(draft, draft.tensors(name, ranks))
    step = choices.choose(option, [s for s in steps if s != "in_place" or name not in draft.maybe_aliased], 0.35)
    if step == "none":
        return name
    if step == "graph_break":
        draft.emit("torch._dynamo.graph_break()", ranks)
        draft.traits.add("breaks_graph")
        return draft.compute("t", f"{name}.clone()", ranks)
    if step == "matmul":
        width = draft.scopes[ranks[0]][name].shape[-1]
        world = draft.world_size
        fill = [[1, 0, 0, 1, 1, 0, 0]] * world
        matrix = draft.tensor("matrix", [(width, width)] * world, [CONTIGUOUS] * world, fill=fill)  # type: ignore[arg-type]
        return draft.compute("t", f"{name} @ {matrix}", ranks, arithmetic=True)
    if step == "in_place":
        draft.prepare_write(name, ranks)
    expression = {
        "add": "{} + " + (_changing_scalar(draft) if step == "add" else ""),
        "scale": "{} * 2",
        "in_place": "{}.add_(1)",
        "negate": "{}.logical_not()",
        "cast": f"({{}}.to(torch.float64) + 1).to({draft.dtype})",
        "copy": "{}.clone()",
        "custom_op": "opaque({})",
    }[step]
    arithmetic = step in ("add", "scale", "in_place", "cast")
    if arithmetic and kind(draft.dtype) == "int":
        headroom = torch.iinfo(draft.dtype).max // 4
        if any(t.numel() and t.max().item() > headroom for t in draft.tensors(name, ranks)):
            raise Inapplicable("an integer could overflow")
    return draft.compute("t", expression.format(name), ranks, arithmetic=arithmetic)


def _changing_scalar(draft: Draft) -> str:
    if not draft.reused:
        return "1"
    return draft.declare("k", str(1 + draft.round), [1 + draft.round] * draft.world_size)


def _steps_for(draft: Draft, tensors: list[torch.Tensor]) -> list[str]:
    steps = ["none", "copy"]
    values = kind(draft.dtype)
    if values == "bool":
        steps.append("negate")
    elif not draft.wide and values != "float8":
        steps += ["add", "scale"]
        steps += ["cast"] if values != "complex" else []
        steps += ["in_place"] if draft.grad != "inputs" and not any(map(overlaps, tensors)) else []
        shapes = {t.shape for t in tensors}
        # TF32 and reduced-precision accumulation are exact only for small operands.
        small = all(t.dim() and 0 < t.shape[-1] <= 16 and t.numel() and t.abs().max() < 256 for t in tensors)
        steps += ["matmul"] if values == "float" and len(shapes) == 1 and small else []
    steps += ["custom_op"] if draft.grad != "inputs" else []
    return [*steps, "graph_break"]
