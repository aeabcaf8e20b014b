"""Outputs that eager rejects, and that `copy_` would cast or broadcast into under compile."""

from typing import Any

import torch
import torch.distributed._functional_collectives as funcol

from harness.fixes._forms import _reject_shape, _size_of_group
from harness.fixes._patching import Fix, Function, Patcher, already_right, meta


@torch.library.custom_op("collective_fixes::reject_output", mutates_args=("output",))
def _reject_output(output: torch.Tensor, input: torch.Tensor) -> None:
    raise ValueError(
        f"An output of dtype {output.dtype} and shape {tuple(output.shape)} does not fit "
        f"an input of dtype {input.dtype} and shape {tuple(input.shape)}"
    )


def _install_checked_outputs(patcher: Patcher) -> None:
    def wrap_gather(original: Function) -> Function:
        def gather(output_tensor: Any, input_tensor: Any, group: Any = None, *rest: Any, **keywords: Any) -> Any:
            size = _size_of_group(group, keywords.get("tag", rest[1] if len(rest) > 1 else ""))
            if output_tensor.dtype != input_tensor.dtype:
                _reject_output(output_tensor.detach(), input_tensor.detach())
            elif output_tensor.numel() != size * input_tensor.numel():
                dim = keywords.get("gather_dim", rest[2] if len(rest) > 2 else 0)
                _reject_shape(output_tensor.detach(), input_tensor.detach(), size, dim, True)
            else:
                original(output_tensor, input_tensor, group, *rest, **keywords)
            return output_tensor

        return gather

    def wrap_reduce_scatter(original: Function) -> Function:
        def reduce_scatter(
            output: Any, input: Any, op: Any = "sum", group: Any = None, *rest: Any, **keywords: Any
        ) -> Any:
            size = _size_of_group(group, keywords.get("tag", rest[2] if len(rest) > 2 else ""))
            if output.dtype != input.dtype:
                _reject_output(output.detach(), input.detach())
            elif size * output.numel() != input.numel():
                dim = keywords.get("scatter_dim", rest[1] if len(rest) > 1 else 0)
                _reject_shape(output.detach(), input.detach(), size, dim, False)
            else:
                original(output, input, op, group, *rest, **keywords)
            return output

        return reduce_scatter

    def wrap_all_to_all(original: Function) -> Function:
        def all_to_all(output: Any, input: Any, *rest: Any, **keywords: Any) -> Any:
            if output.dtype == input.dtype:
                return original(output, input, *rest, **keywords)
            _reject_output(output.detach(), input.detach())
            return output

        return all_to_all

    def wrap_list_gather(original: Function) -> Function:
        def list_gather(tensor_list: Any, tensor: Any, *rest: Any, **keywords: Any) -> Any:
            for output in tensor_list:
                # Sizes may differ along dim 0, where ranks' inputs are uneven.
                oversized = output.dim() != tensor.dim() and output.numel() != tensor.numel()
                if output.dtype != tensor.dtype or oversized:
                    _reject_output(output.detach(), tensor.detach())
                    return tensor_list
            return original(tensor_list, tensor, *rest, **keywords)

        return list_gather

    patcher.function(["all_gather_tensor_inplace"], ["output_tensor", "input_tensor", "group"], wrap_gather)
    patcher.function(["reduce_scatter_tensor_inplace"], ["output", "input", "op", "group"], wrap_reduce_scatter)
    patcher.function(["all_to_all_inplace"], ["output", "input"], wrap_all_to_all)
    patcher.function(["all_gather_inplace"], ["tensor_list", "tensor"], wrap_list_gather)


def _rejects_other_dtypes(group: Any) -> bool:
    funcol.all_gather_tensor_inplace(meta(4), meta(2), group)
    try:
        funcol.all_gather_tensor_inplace(meta(4, dtype=torch.int64), meta(2), group)
    except (TypeError, ValueError, RuntimeError):
        return True
    return False


CHECKED_OUTPUTS = Fix(
    "checked_outputs",
    "compiled collectives reject an output of the wrong dtype or size",
    lambda: already_right(_rejects_other_dtypes),
    _install_checked_outputs,
)
