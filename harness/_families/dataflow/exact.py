"""Keeps a long program's values exact, however a pass regroups its sums and whatever a kernel computes in."""

from collections.abc import Sequence

import torch

from harness._program.nodes import Inapplicable, Reduction
from harness._program.semantics import Semantics
from harness._program.values import exact_limit

_MOST_STEPS = 1 << 17  # for wide dtypes; far below what they hold, since signs can cancel within a sum
_HEADROOM = 4  # for narrow ones


class Dyadic(Semantics):
    """Each tensor's values are few steps of one power of two."""

    averages_round = False

    def require_room(self, tensor: torch.Tensor) -> None:
        values, most = tensor.detach().double(), min(_MOST_STEPS, exact_limit(tensor.dtype) // _HEADROOM)
        largest = values.abs().max().item() if values.numel() else 0
        step = 1.0
        while largest <= most * step:
            if not (values % step).any():
                return
            step /= 2
        raise Inapplicable("a value could round or overflow")

    def reduce(self, tensors: Sequence[torch.Tensor], reduction: Reduction) -> torch.Tensor:
        if reduction == "avg" and (len(tensors).bit_count() > 1 or not tensors[0].is_floating_point()):
            raise Inapplicable("this average could round")
        return super().reduce(tensors, reduction)
