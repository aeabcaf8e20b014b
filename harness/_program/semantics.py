"""What a collective does with its tensors: as documented, or as a known fault has it."""

from collections.abc import Sequence
from typing import Any

import torch

from harness._program import reductions
from harness._program.nodes import Inapplicable, Reduction
from harness._program.values import magnitude, require_exact


class Semantics:
    """The documented behaviour. Each subclass departs from it in one way, and so predicts a fault's values."""

    averages_round = True

    def require_room(self, tensor: torch.Tensor) -> None:
        """Values are not negative, so a result bounds every partial sum. It may use half, so rounding can't hide."""
        require_exact(2 * magnitude(tensor), tensor.dtype)

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def target(self, tensor: torch.Tensor) -> torch.Tensor:
        """Where a result that is meant for this tensor lands."""
        return tensor

    def reduce(self, tensors: Sequence[torch.Tensor], reduction: Reduction) -> torch.Tensor:
        return reductions.reduce(tensors, reduction)

    def returned(self, results: list[Any], inputs: Sequence[torch.Tensor], reduction: Reduction) -> list[Any]:
        return results


DOCUMENTED = Semantics()


def _one_run_of_memory(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(tensor.shape)


class RawInputs(Semantics):
    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        return _one_run_of_memory(tensor)


class RawMemory(RawInputs):
    def target(self, tensor: torch.Tensor) -> torch.Tensor:
        return _one_run_of_memory(tensor)

    def reduce(self, tensors: Sequence[torch.Tensor], reduction: Reduction) -> torch.Tensor:
        if reduction == "avg":
            raise Inapplicable("the division that follows the sum does mind strides")
        return super().reduce(tensors, reduction)


class MemoryOrder(RawInputs):
    """Raw memory moves between copies that keep the strides of each rank's input."""

    def returned(self, results: list[Any], inputs: Sequence[torch.Tensor], reduction: Reduction) -> list[Any]:
        copies = [torch.empty_like(each) for each in inputs]
        if len(inputs) != len(results):
            raise Inapplicable("it takes one input on each rank")
        if any(each.requires_grad or each.stride() != copy.stride() for each, copy in zip(inputs, copies, strict=True)):
            raise Inapplicable("the compiler chooses the layout of a copy of a tensor with gaps, or of a gradient")
        for copy, result in zip(copies, results, strict=True):
            _one_run_of_memory(copy).copy_(result)
        return copies


class RankOrder(Semantics):
    """A gather lays its inputs end to end, whatever its dimension."""

    def returned(self, results: list[Any], inputs: Sequence[torch.Tensor], reduction: Reduction) -> list[Any]:
        joined = torch.cat([each.flatten() for each in inputs])
        return [result if result is None else joined.view(result.shape) for result in results]


class Unwritten(Semantics):
    def target(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone()


class PartsApart(Semantics):
    def reduce(self, tensors: Sequence[torch.Tensor], reduction: Reduction) -> torch.Tensor:
        return torch.view_as_complex(super().reduce([torch.view_as_real(each) for each in tensors], reduction))


class AlwaysSums(Semantics):
    def reduce(self, tensors: Sequence[torch.Tensor], reduction: Reduction) -> torch.Tensor:
        return super().reduce(tensors, "sum")


class GradientOfSum(Semantics):
    def reduce(self, tensors: Sequence[torch.Tensor], reduction: Reduction) -> torch.Tensor:
        total = torch.stack(list(tensors)).sum(0)
        return super().reduce(tensors, reduction).detach() + (total - total.detach())


class GradientReducedAlike(GradientOfSum):
    def returned(self, results: list[Any], inputs: Sequence[torch.Tensor], reduction: Reduction) -> list[Any]:
        return list(_ReduceGradients.apply(results[0], len(results), reduction))  # type: ignore[no-untyped-call]


class _ReduceGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, ranks: int, reduction: Reduction) -> tuple[torch.Tensor, ...]:
        ctx.reduction = reduction
        return tuple(result.clone() for _ in range(ranks))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return reductions.reduce(gradients, ctx.reduction), None, None
