"""The same steps in one process.

Each step starts from the weights that the ranks had, and its update is made from the gradients that they had. So
rounding does not compound, and a mistake shows in the step and the quantity in which it is made.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from harness._training.file import TrainingFile
from harness._training.parts import wide
from harness._training.trajectory import Step
from harness._training.watch import Watch

# In units of a dtype's epsilon. Sums of 16-bit values are kept in float32, whose own sums round at each term.
_NUDGE = {2: 1, 4: 4, 8: 4}


@dataclass(frozen=True)
class Computed:
    values: dict[tuple[str, str], torch.Tensor]  # by kind and parameter
    epsilons: dict[tuple[str, str], float]  # of the dtype that each came in
    modules: dict[str, Any]


def one_process(
    file: TrainingFile, steps: Sequence[Step], dtype: Any, *, late: bool = False, probe: int = 0, watched: int = 0
) -> Iterator[Computed]:
    """A `probe` moves every value in its last bits, which shows how else the step could round.

    With `late`, gradients are read after an update.
    """
    model, chance = file.model(dtype).to(file.device), _Probe(probe)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    optimizer = file.optimizer(list(model.parameters()))
    for number, step in enumerate(steps, 1):
        for name, copies in step.before.items():
            parameters[name].data.copy_(chance.nudged(copies[0], parameters[name]))
        optimizer.zero_grad()
        watch = Watch(dict(model.named_modules()) if number == watched else {})
        batch = tree_map_only(torch.Tensor, chance.nudged_data, file.placed(step.batch, dtype, file.device))
        loss = file.names["loss"](model, *batch)
        watch.forward, scale = False, chance.scale(loss)
        loss.backward(torch.full_like(loss, scale))
        if late:
            file.optimizer(list(model.parameters())).step()
        values, epsilons = {("loss", ""): _copied(loss).reshape(())}, {("loss", ""): epsilon(loss.dtype)}
        for name, copies in (step.late if late else step.gradients).items():
            parameter, own = parameters[name], parameters[name].grad
            values["gradient", name] = torch.zeros_like(copies[0]) if own is None else _copied(own.to_dense()) / scale
            epsilons["gradient", name] = epsilons["weight", name] = epsilon(parameter.dtype)
        for name, copies in (step.late if late else step.gradients).items():
            parameter, own = parameters[name], parameters[name].grad
            parameter.data.copy_(step.before[name][0])
            if own is not None:
                given = chance.nudged(copies[0], parameter)
                parameter.grad = given.sparse_mask(own.coalesce()) if own.is_sparse else given
        optimizer.step()
        values |= {("weight", name): _copied(parameters[name]) for name in step.before}
        yield Computed(values, epsilons, watch.close())


class _Probe:
    """Number 0 changes nothing. The others come in opposite pairs, so that one of the two crosses a near kink."""

    def __init__(self, number: int) -> None:
        self._number, self._generator = number, torch.Generator().manual_seed((number + 1) // 2)

    def nudged(self, value: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        if self._number and like.is_floating_point():
            reach = (-1) ** self._number * _NUDGE.get(like.element_size(), 0) * epsilon(like.dtype)
            drawn = torch.rand(value.shape, generator=self._generator, dtype=torch.float64)
            value = _copied(value) * (1 + reach * (2 * drawn - 1))
        return value.to(like, copy=True)

    def nudged_data(self, value: torch.Tensor) -> torch.Tensor:
        """A whole number, or one that comes again, may be a label that the step compares with."""
        if not (self._number and value.is_floating_point()):
            return value
        _, kinds, counts = value.unique(return_inverse=True, return_counts=True)
        return torch.where((value == value.round()) | (counts[kinds] > 1), value, self.nudged(value, value))

    def scale(self, loss: torch.Tensor) -> float:
        """For the backward pass, which then rounds anew even where no weight enters. It stays as near to 1 as a nudge
        does, since not all of a gradient need follow it."""
        return float(self.nudged(torch.ones(()), loss))


def _copied(tensor: torch.Tensor) -> torch.Tensor:
    return wide(tensor.detach().to("cpu", copy=True))


def epsilon(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0.0
