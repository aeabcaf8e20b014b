"""A compiled function whose input is the pending result of a collective."""

import functools
import inspect
from typing import Any

import torch
import torch.distributed._functional_collectives as funcol

from harness.fixes._patching import Fix, Patcher, UnexpectedTorch


def _unwraps_pending_inputs() -> bool:
    from torch._functorch import aot_autograd

    return hasattr(aot_autograd, "process_inputs") and "act_input" in inspect.getsource(aot_autograd.process_inputs)


def _install_pending_input_gradients(patcher: Patcher) -> None:
    from torch._functorch import aot_autograd

    original = vars(aot_autograd)["process_inputs"]
    if next(iter(inspect.signature(original).parameters)) != "flat_args":
        raise UnexpectedTorch(f"torch {torch.__version__} has no process_inputs(flat_args, ...)")

    @functools.wraps(original)
    def process_inputs(flat_args: list[Any], *arguments: Any, **keywords: Any) -> Any:
        # The wrapper has the autograd history. The tensor inside, which is traced in its place, has none.
        live = [isinstance(each, funcol.AsyncCollectiveTensor) and each.requires_grad for each in flat_args]
        traced, unwrapped = original(flat_args, *arguments, **keywords)
        for at in (at for at, each in enumerate(traced) if live[at] and not each.requires_grad):
            with torch.enable_grad():
                traced[at] = traced[at].detach().requires_grad_().clone()  # no leaf, so it may be written to
        return traced, unwrapped

    patcher.attribute(aot_autograd, "process_inputs", process_inputs)


PENDING_INPUT_GRADIENTS = Fix(
    "pending_input_gradients",
    "a compiled function gives a gradient for an input that is a collective's pending result",
    lambda: "" if _unwraps_pending_inputs() else "this torch gets it right",
    _install_pending_input_gradients,
)
