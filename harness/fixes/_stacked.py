"""The stacked forms of the single-tensor gather and reduce_scatter."""

from typing import Any

import torch
import torch.distributed._functional_collectives as funcol

from harness.fixes._forms import _gather_views, _joined_shapes, _reject_shape, _scatter_views, _size_of_group
from harness.fixes._patching import Fix, Function, Patcher, already_right, meta, tensors_in, without_gloo


def _install_stacked_gather(patcher: Patcher) -> None:
    def wrap(original: Function) -> Function:
        def gather(
            output_tensor: torch.Tensor,
            input_tensor: torch.Tensor,
            group: Any = None,
            async_op: bool = False,
            tag: str = "",
            gather_dim: int = 0,
            **newer: Any,
        ) -> torch.Tensor:
            size = _size_of_group(group, tag)
            views = _gather_views(output_tensor, input_tensor, size, gather_dim)
            if views is None:
                _reject_shape(output_tensor.detach(), input_tensor.detach(), size, gather_dim, True)
            else:
                original(views[0], views[1], group, async_op, tag, views[2], **newer)
            return output_tensor

        return gather

    parameters = ["output_tensor", "input_tensor", "group", "async_op", "tag", "gather_dim"]
    patcher.function(["all_gather_tensor_inplace"], parameters, wrap)


def _install_stacked_reduce_scatter(patcher: Patcher) -> None:
    def wrap(original: Function) -> Function:
        def reduce_scatter(
            output: torch.Tensor,
            input: torch.Tensor,
            op: str = "sum",
            group: Any = None,
            async_op: bool = False,
            scatter_dim: int = 0,
            tag: str = "",
            **newer: Any,
        ) -> torch.Tensor:
            size = _size_of_group(group, tag)
            views = _scatter_views(output, input, size, scatter_dim)
            if views is None:
                _reject_shape(output.detach(), input.detach(), size, scatter_dim, False)
            else:
                original(views[0], views[1], op, group, async_op, views[2], tag, **newer)
            return output

        return reduce_scatter

    parameters = ["output", "input", "op", "group", "async_op", "scatter_dim", "tag"]
    patcher.function(["reduce_scatter_tensor_inplace"], parameters, wrap)


def _install_gloo_stacked(patcher: Patcher) -> None:
    def lift(block: Any, whole: Any, size: int) -> Any:
        """With a leading dimension of 1 on each block, a stack is a concatenation."""
        if isinstance(block, list):
            return [lift(*pair, size) for pair in zip(block, whole, strict=True)]
        return block.unsqueeze(0) if whole.shape == _joined_shapes(block, size, 0)[1] else block

    def gather(method: Function, group: Any, output: Any, input: Any, *rest: Any) -> Any:
        return method(group, output, lift(input, output, group.size()), *rest)

    def reduce_scatter(method: Function, group: Any, output: Any, input: Any, *rest: Any) -> Any:
        output = lift(output, input, group.size())
        # Gloo's own checks of these abort the process on older releases.
        for block, whole in zip(tensors_in(output), tensors_in(input), strict=True):
            if whole.dtype != block.dtype or whole.shape != _joined_shapes(block, group.size(), 0)[0]:
                raise ValueError(
                    f"An input of dtype {whole.dtype} and shape {tuple(whole.shape)} is not {group.size()} blocks "
                    f"like the output, of dtype {block.dtype} and shape {tuple(block.shape)}"
                )
        return method(group, output, input, *rest)

    gathers = ["_allgather_base", "all_gather_single", "allgather_into_tensor_coalesced", "all_gather_single_coalesced"]
    scatters = ["_reduce_scatter_base", "reduce_scatter_single"]
    patcher.gloo_methods(gathers, gather)
    patcher.gloo_methods(
        [*scatters, "reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced"], reduce_scatter
    )


STACKED_GATHER = Fix(
    "stacked_gather",
    "all_gather_into_tensor compiles with a stacked output",
    lambda: already_right(lambda group: funcol.all_gather_tensor_inplace(meta(2, 3), meta(3), group) is not None),
    _install_stacked_gather,
)
STACKED_REDUCE_SCATTER = Fix(
    "stacked_reduce_scatter",
    "reduce_scatter_tensor compiles with a stacked input",
    lambda: already_right(
        lambda group: funcol.reduce_scatter_tensor_inplace(meta(3), meta(2, 3), "sum", group) is not None
    ),
    _install_stacked_reduce_scatter,
)
GLOO_STACKED = Fix("gloo_stacked", "Gloo takes the stacked and 0-d forms in eager", without_gloo, _install_gloo_stacked)
