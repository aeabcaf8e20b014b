"""torch.distributed.nn.functional, the older collectives with gradients."""

import inspect
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as nn

from harness.fixes._patching import Fix, Function, Patcher, UnexpectedTorch

# For each class, where `forward` takes its reduce op, and the ops for which its backward pass is right.
_RIGHT_GRADIENTS = {
    "_AllReduce": (0, ("SUM", "AVG", "PREMUL_SUM")),
    "_Reduce": (1, ("SUM",)),
    "_Reduce_Scatter": (0, ("SUM",)),
}


def _wrap_pass(patcher: Patcher, owner: str, name: str, parameter: str, call: Function) -> None:
    original = getattr(getattr(nn, owner, None), name, None)
    if original is None or parameter not in inspect.signature(original).parameters:
        raise UnexpectedTorch(f"torch {torch.__version__} has no {owner}.{name} that takes {parameter}")

    def wrapper(ctx: Any, *arguments: Any) -> Any:
        return call(original, ctx, *arguments)

    wrapper.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
    patcher.attribute(getattr(nn, owner), name, staticmethod(wrapper))


def _install_nn_outputs(patcher: Patcher) -> None:
    def forward(original: Function, ctx: Any, op: Any, group: Any, output: torch.Tensor, *inputs: Any) -> Any:
        result = original(ctx, op, group, output, *inputs)
        if result is not output:
            output.data.copy_(result)
        return result

    _wrap_pass(patcher, "_Reduce_Scatter", "forward", "tensor", forward)


def _install_nn_gradients(patcher: Patcher) -> None:
    def forward_for(at: int, right: tuple[str, ...]) -> Function:
        def forward(original: Function, ctx: Any, *arguments: Any) -> Any:
            ctx.gradient_is_right = any(arguments[at] == getattr(dist.ReduceOp, name) for name in right)
            return original(ctx, *arguments)

        return forward

    def backward(original: Function, ctx: Any, *gradients: Any) -> Any:
        if not ctx.gradient_is_right and dist.get_world_size(ctx.group) > 1:
            raise RuntimeError("This backward only supports ReduceOp.SUM; gather the tensors and reduce them locally")
        return original(ctx, *gradients)

    for owner, rule in _RIGHT_GRADIENTS.items():
        _wrap_pass(patcher, owner, "forward", "op", forward_for(*rule))
        _wrap_pass(patcher, owner, "backward", "grad_output", backward)


def _install_nn_broadcast_root(patcher: Patcher) -> None:
    def backward(original: Function, ctx: Any, *gradients: Any) -> Any:
        ctx.rank = dist.get_rank()  # it is compared with the root, which is a global rank
        return original(ctx, *gradients)

    _wrap_pass(patcher, "_Broadcast", "backward", "grad_output", backward)


NN_BROADCAST_ROOT = Fix(
    "nn_broadcast_root",
    "nn.functional's broadcast gives its gradient to the root of any group",
    lambda: "" if "get_rank(group=group)" in inspect.getsource(nn._Broadcast) else "this torch has rewritten the code",
    _install_nn_broadcast_root,
)
NN_OUTPUTS = Fix("nn_outputs", "nn.functional's reduce_scatter fills a strided output", str, _install_nn_outputs)
NN_GRADIENTS = Fix(
    "nn_gradients", "nn.functional's reductions raise instead of giving a wrong gradient", str, _install_nn_gradients
)
