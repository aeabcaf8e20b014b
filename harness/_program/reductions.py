"""What each reduce op means, on plain tensors."""

import functools
from collections.abc import Callable, Sequence

import torch

from harness._program.nodes import Inapplicable, Reduction
from harness._program.values import kind, magnitude, require_exact

PREMUL_FACTOR = 2.0
_BITWISE: dict[Reduction, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]]
_BITWISE = {"band": torch.bitwise_and, "bor": torch.bitwise_or, "bxor": torch.bitwise_xor}
_WIDEST = {"bool": torch.int64, "int": torch.int64, "float": torch.float64, "complex": torch.complex128}
_DEFINED: dict[str, tuple[Reduction, ...]] = {
    "bool": ("sum", "max", "min", "product", *_BITWISE),
    "int": ("sum", "max", "min", "product", "avg", *_BITWISE),
    "float": ("sum", "max", "min", "product", "avg", "premul_sum"),
    "complex": ("sum", "product", "avg"),
}


def reductions_for(dtype: torch.dtype) -> Sequence[Reduction]:
    """The reduce ops that have a meaning for this dtype."""
    if kind(dtype) not in _DEFINED:
        raise Inapplicable("8-bit floats leave no room for exact sums")
    return _DEFINED[kind(dtype)]


def reduce(tensors: Sequence[torch.Tensor], reduction: Reduction) -> torch.Tensor:
    """Raises Inapplicable if some order of evaluation could give another result."""
    dtype = tensors[0].dtype
    if reduction in _BITWISE:
        return functools.reduce(_BITWISE[reduction], tensors).clone()
    stack = torch.stack(list(tensors)).to(_WIDEST[kind(dtype)])
    if reduction in ("max", "min"):
        extreme = stack.amax(0) if reduction == "max" else stack.amin(0)
        if stack.requires_grad and ((stack == extreme).sum(0) > 1).any():
            raise Inapplicable("a tie has no single gradient")
        return extreme.to(dtype)
    if reduction == "product":
        factors = magnitude(stack)
        powers_of_two = kind(dtype) == "float" and bool((torch.frexp(factors).mantissa == 0.5).all())
        if not powers_of_two or (factors.log2().abs().sum(0) > 12).any():
            require_exact(factors.clamp(min=1).prod(0), dtype)
        # Not prod(): its gradient divides, which rounds.
        return functools.reduce(torch.mul, stack.unbind()).to(dtype)
    if reduction == "premul_sum":
        stack = stack * PREMUL_FACTOR
    require_exact(magnitude(stack).sum(0), dtype)
    total = stack.sum(0)
    if reduction == "avg":
        if kind(dtype) == "int" and (total % len(tensors)).any():
            raise Inapplicable("torch does not say how an integer average rounds")
        total = total // len(tensors) if kind(dtype) == "int" else total / len(tensors)
    return total.to(dtype)
