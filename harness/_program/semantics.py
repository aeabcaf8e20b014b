"""How a program's values are reduced, and kept exact."""

from collections.abc import Sequence

import torch

from harness._program import reductions
from harness._program.nodes import Reduction
from harness._program.values import magnitude, require_exact


class Semantics:
    averages_round = True

    def require_room(self, tensor: torch.Tensor) -> None:
        """Values are not negative, so a result bounds every partial sum. It may use half, so rounding can't hide."""
        require_exact(2 * magnitude(tensor), tensor.dtype)

    def reduce(self, tensors: Sequence[torch.Tensor], reduction: Reduction) -> torch.Tensor:
        return reductions.reduce(tensors, reduction)


DOCUMENTED = Semantics()
