"""The two documented forms of a gathered tensor. `conform fix --diff` copies this code into its patch."""

from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.distributed_c10d as c10d
from torch.distributed._functional_collectives import _resolve_group_name


def _size_of_group(group: Any, tag: str) -> int:
    return c10d._get_group_size_by_name(_resolve_group_name(group or dist.group.WORLD, tag))  # type: ignore[arg-type]


def _joined_shapes(block: torch.Tensor, group_size: int, dim: int) -> tuple[Any, Any]:
    """The shapes that torch.cat and torch.stack give for `group_size` blocks; None where they raise."""
    shape, ndim = list(block.shape), block.dim()
    concatenated = stacked = None
    if -ndim <= dim < ndim:
        at = dim % ndim
        concatenated = (*shape[:at], shape[at] * group_size, *shape[at + 1 :])
    if -ndim - 1 <= dim <= ndim:
        at = dim % (ndim + 1)
        stacked = (*shape[:at], group_size, *shape[at:])
    return concatenated, stacked


def _as_concatenation(whole: torch.Tensor, block: torch.Tensor, group_size: int, dim: int) -> Any:
    """Views of both, and a dimension along which `whole` is a concatenation. None if it is neither form."""
    concatenated, stacked = _joined_shapes(block, group_size, dim)
    if concatenated is not None and whole.dim() == len(concatenated) and tuple(whole.shape) == concatenated:
        return whole, block, dim % block.dim()
    if stacked is not None and whole.dim() == len(stacked) and tuple(whole.shape) == stacked:
        return (whole if dim == 0 else whole.movedim(dim, 0)), block.unsqueeze(0), 0
    return None


def _without_leading_ones(output: torch.Tensor, ndim: int) -> torch.Tensor:
    """`copy_` has always filled an output with extra dimensions of 1 correctly, so that keeps working."""
    while output.dim() > ndim and output.shape[0] == 1:
        output = output.squeeze(0)
    return output


def _gather_views(output: torch.Tensor, input: torch.Tensor, group_size: int, dim: int) -> Any:
    views = _as_concatenation(output, input, group_size, dim)
    if views is None:
        views = _as_concatenation(_without_leading_ones(output, max(input.dim(), 1)), input, group_size, dim)
    return views


def _scatter_views(output: torch.Tensor, input: torch.Tensor, group_size: int, dim: int) -> Any:
    views = _as_concatenation(input, output, group_size, dim)
    if views is None:
        views = _as_concatenation(input, _without_leading_ones(output, input.dim()), group_size, dim)
    return None if views is None else (views[1], views[0], views[2])


# A `raise` in traced code reaches the user as Dynamo's own error. This op raises when the graph runs,
# and claims to write the output so that it is not removed as dead code.
@torch.library.custom_op("collective_fixes::reject_shape", mutates_args=("output",))
def _reject_shape(output: torch.Tensor, input: torch.Tensor, group_size: int, dim: int, gathers: bool) -> None:
    whole, block = (output, input) if gathers else (input, output)
    names = ("output", "input") if gathers else ("input", "output")
    forms = zip(_joined_shapes(block, group_size, dim), ("concatenated", "stacked"), strict=True)
    allowed = " or ".join(f"{shape} ({form})" for shape, form in forms if shape is not None)
    raise ValueError(
        f"For an {names[1]} of shape {tuple(block.shape)} and world size {group_size}, the {names[0]} must have "
        f"shape {allowed or f'(none: dim {dim} is out of range)'}, but it has shape {tuple(whole.shape)}"
    )
