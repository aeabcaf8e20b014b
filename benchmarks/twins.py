"""For each silent entry of known.toml, a fault with its trigger and another cause. As a --preload file, it plants the
one that the variable TWIN names.

Where a reference fix takes the trigger away, the twin lies beneath that fix, as a second fault in Gloo would.
"""

import inspect
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as nn
from planting import acts, after, kernel, patcher, program_text, spoil, spoil_last, traced

from harness.fixes._patching import Function, tensors_in

Op = dist.ReduceOp


def functional(name: str, function: str, when: Function, change: Function) -> None:
    """In a functional collective's Python code, eager or traced. `change` gets the result and the arguments."""

    def wrap(original: Function) -> Function:
        def twin(*arguments: Any, **keywords: Any) -> Any:
            first = tensors_in(arguments)[0]
            result = original(*arguments, **keywords)
            return change(result, first) if first.numel() and when(*arguments) and acts(name) else result

        return twin

    patcher.function(function.split(), [], wrap)


def gradient(name: str, owner: Any, when: Function) -> None:
    """In nn.functional: the backward pass gives twice the gradient."""
    original = owner.backward

    def backward(ctx: Any, *grad_output: Any) -> Any:
        *rest, last = original(ctx, *grad_output)
        return (*rest, 2 * last if last.numel() and when(ctx, *grad_output) and acts(name) else last)

    backward.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
    patcher.attribute(owner, "backward", staticmethod(backward))


def clears_strided_output(name: str) -> None:
    original: Function = nn._Reduce_Scatter.forward

    def forward(ctx: Any, op: Any, group: Any, tensor: torch.Tensor, *inputs: Any) -> Any:
        if not tensor.is_contiguous() and acts(name):
            tensor.data.zero_()
        return original(ctx, op, group, tensor, *inputs)

    patcher.attribute(nn._Reduce_Scatter, "forward", staticmethod(forward))


def mispredicts_dtype(name: str) -> None:
    def fake(tensors: list[torch.Tensor], *_: Any) -> list[torch.Tensor]:
        dtypes = [torch.float64 if not t.is_contiguous() and acts(name) else t.dtype for t in tensors]
        return [t.new_empty(t.shape, dtype=dtype) for t, dtype in zip(tensors, dtypes, strict=True)]

    LIBRARY.impl("all_reduce_coalesced", fake, "Meta", allow_override=True)


def uses_input_as_scratch(name: str) -> None:
    def call(original: Function, x: torch.Tensor, *rest: Any) -> Any:
        result = original(x, *rest)
        if x.dtype == torch.float64 and not x.dim() and acts(name):
            spoil(x)
        return result

    patcher.kernel("all_reduce", call)


def has_an_eager_rank(*_: Any) -> bool:
    return any(frame.frame.f_locals.get("request", {}).get("eager_ranks") for frame in inspect.stack(0))


def strided(tensor: torch.Tensor, *_: Any) -> bool:
    return not tensor.is_contiguous()


def says(words: str) -> Function:
    return lambda *_: words in program_text()


LIBRARY = torch.library.Library("_c10d_functional", "IMPL")
GATHER, COALESCED = (
    "all_gather_single all_gather_tensor",
    "reduce_scatter_single_coalesced reduce_scatter_tensor_coalesced",
)
TWINS: dict[str, Callable[[str], None]] = {
    "funcol.all_gather_tensor-eager-error-dim_negative-unit_dim": partial(
        functional, function=GATHER, when=lambda x, dim, *_: dim < 0 and 1 in x.shape, change=lambda y, x: y.flip(-1)
    ),
    "funcol.all_gather_tensor-eager-error-dtype_complex64-scalar": partial(
        functional, function=GATHER, when=lambda x, *_: x.is_complex() and not x.dim(), change=lambda y, x: y + 1
    ),
    "funcol.reduce_scatter_tensor_coalesced-eager-wrong-dim_positive": partial(
        functional,
        function=COALESCED,
        when=lambda xs, op, dims, *_: dims[0],
        change=lambda ys, x: (spoil_last(x.data), ys)[1],
    ),
    "funcol.reduce_scatter_tensor_coalesced-eager-wrong-after_in_place-grad_weights": partial(
        functional, function=COALESCED, when=says(".add_(1)"), change=lambda ys, x: [ys[0], 2 * ys[1]]
    ),
    "dist.all_reduce-eager-wrong-dtype_bool": partial(
        after, method="allreduce", when=lambda t, g, o: t.dtype == torch.bool and o.reduceOp == Op.SUM, harm=spoil_last
    ),
    "funcol.reduce_scatter_tensor-eager-wrong-dtype_complex64-reduce_product": partial(
        kernel, op="reduce_scatter_tensor", when=lambda x, op, *_: x.is_complex() and op == "product", change=torch.conj
    ),
    "dist.all_reduce-eager-wrong-layout_stepped": partial(after, method="allreduce", when=strided, harm=spoil_last),
    "dist.all_reduce-eager-wrong-odd_layout_transposed": partial(
        after, method="allreduce", when=strided, harm=spoil_last
    ),
    "dist.all_to_all_single-eager-wrong-layout_channels_last": partial(
        after, method="alltoall_base all_to_all_single", when=strided, harm=spoil_last
    ),
    "dist.scatter-eager-wrong-layout_stepped": partial(after, method="scatter", when=strided, harm=spoil_last),
    "nn.reduce_scatter-eager-wrong-out_layout_stepped": clears_strided_output,
    "nn.all_reduce-eager-wrong-grad_inputs-reduce_max": partial(
        gradient, owner=nn._AllReduce, when=lambda ctx, _: ctx.op != Op.SUM
    ),
    "nn.gather-eager-wrong-grad_inputs-grad_layout_stepped": partial(
        gradient, owner=nn._Gather, when=lambda _, *grads: any(map(strided, grads))
    ),
    "nn.broadcast-eager-wrong-grad_inputs-group_last": partial(
        gradient, owner=nn._Broadcast, when=lambda ctx, _: ctx.src != dist.get_group_rank(ctx.group, ctx.src)
    ),
    "funcol.all_reduce_coalesced-compiled-wrong-layout_transposed-read_metadata": mispredicts_dtype,
    "funcol.reduce_scatter_tensor-inductor-wrong-dtype_bool-reduce_max": partial(
        kernel,
        op="reduce_scatter_tensor",
        when=lambda x, *_: x.dtype == torch.int64 and says("torch.bool")(),
        change=spoil_last,
    ),
    "dist.all_reduce-compiled-wrong-dtype_float64-scalar": uses_input_as_scratch,
    "funcol.broadcast-inductor-wrong-odd_layout_transposed": partial(
        kernel, op="broadcast_", when=strided, change=spoil_last
    ),
    "funcol.all_reduce-compiled-hang-grad_weights-several_calls-source_odd_alias": partial(
        traced,
        function="all_reduce",
        when=lambda *_: says("weight")() and says(" if rank ==")(),
        change=lambda f, *_: f() + 1,
    ),
    "funcol.all_gather_into_tensor_coalesced-eager-wrong-second_dtype_wider": partial(
        kernel, op="all_gather_into_tensor_coalesced", when=says("torch.float64"), change=spoil_last
    ),
    "dist.all_reduce-inductor-wrong-grad_weights": partial(
        kernel, op="all_reduce_", when=says("weight"), change=spoil_last
    ),
    "dist._coalescing_manager-compiled-crash-odd_eager": partial(
        after, method="allreduce_coalesced", when=has_an_eager_rank, harm=spoil_last
    ),
}

if chosen := os.environ.get("TWIN"):
    TWINS[chosen](chosen)
