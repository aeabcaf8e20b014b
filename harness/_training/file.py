"""A training file's functions, called the same way on every rank and in the one process."""

import random
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_RATE = 0.01
_STRIDE = 1_000_003  # between the seeds of the steps, so that nearby seeds share no batch
_CASTS = {torch.float16: "half", torch.bfloat16: "bfloat16", torch.float32: "float", torch.float64: "double"}


class Unjudgeable(Exception):
    """No verdict would mean anything. The message gives the cause and the remedy."""


@dataclass(frozen=True)
class TrainingFile:
    names: dict[str, Any]  # that it defines
    steps: int
    dtype_name: str  # empty leaves the model and the batches as the file makes them
    seed: int
    device: Any

    @property
    def dtype(self) -> Any:
        return getattr(torch, self.dtype_name) if self.dtype_name else None

    def model(self, dtype: Any = None) -> Any:
        _seed(self.seed)
        model = self.names["model"]()
        if not isinstance(model, torch.nn.Module):
            raise Unjudgeable(f"`model` returns {type(model).__name__}; return a torch.nn.Module")
        if any(parameter.is_meta for parameter in model.parameters()):
            raise Unjudgeable(
                "`model` has parameters on the meta device, with no values to start from; initialise them"
            )
        for each in filter(None, (self.dtype, dtype)):
            getattr(model, _CASTS[each])()  # `to` would also cast a complex buffer
        return model

    def batch(self, step: int) -> tuple[Any, ...]:
        _seed(self.seed + _STRIDE * (1 + step))
        return self.placed(self.names["batch"](step), self.dtype, "cpu")

    def placed(self, batch: Any, dtype: Any, device: Any) -> tuple[Any, ...]:
        """A copy, since a step may write to its batch."""

        def place(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.detach().to(device, dtype if tensor.is_floating_point() else None, copy=True)

        return tuple(tree_map_only(torch.Tensor, place, batch if isinstance(batch, (list, tuple)) else [batch]))

    def optimizer(self, parameters: list[Any]) -> Any:
        if "optimizer" in self.names:
            return self.names["optimizer"](parameters)
        return torch.optim.SGD(parameters, _RATE, foreach=False)  # which takes no DTensors among plain tensors


def _seed(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed % 2**32)
