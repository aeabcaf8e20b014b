"""The same steps in one process.

Each step starts from the weights that the ranks had, and its update is made from the gradients that they had. So
rounding does not compound, and a mistake shows in the step and the quantity in which it is made.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from harness._training.file import TrainingFile
from harness._training.parts import wide
from harness._training.trajectory import Copies, Step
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
    """A `probe` moves every value in its last bits, which shows how else the step could round. Probes come in
    opposite pairs, so that one of the two crosses a near kink or tie. With `late`, gradients are read after an update.
    """
    model = file.model(dtype).to(file.device)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    optimizer, generator = file.optimizer(list(model.parameters())), torch.Generator().manual_seed((probe + 1) // 2)

    def taken(copies: Copies, name: str, nudged: bool) -> torch.Tensor:
        value, like = copies[name][0], parameters[name]
        if nudged and like.is_floating_point():
            reach = (-1) ** probe * _NUDGE[like.element_size()] * torch.finfo(like.dtype).eps
            value = value * (1 + reach * (2 * torch.rand(value.shape, generator=generator, dtype=value.dtype) - 1))
        return value.to(like, copy=True)

    def load(weights: Copies, nudged: bool) -> None:
        for name in weights:
            parameters[name].data.copy_(taken(weights, name, nudged))

    for number, step in enumerate(steps, 1):
        load(step.before, bool(probe))
        optimizer.zero_grad()
        watch = Watch(dict(model.named_modules()) if number == watched else {})
        loss = file.names["loss"](model, *file.placed(step.batch, dtype, file.device))
        watch.forward = False
        loss.backward()
        if late:
            file.optimizer(list(model.parameters())).step()
        seen = {("loss", ""): loss.detach().reshape(())}
        for name in step.before:
            gradient = parameters[name].grad
            seen["gradient", name] = torch.zeros_like(parameters[name]) if gradient is None else gradient.to_dense()
        values = {key: wide(value.detach().to("cpu", copy=True)) for key, value in seen.items()}
        load(step.before, False)
        for name in (name for name in step.before if parameters[name].grad is not None):
            given, own = taken(step.late if late else step.gradients, name, bool(probe)), parameters[name].grad
            parameters[name].grad = given.sparse_mask(own.coalesce()) if own.is_sparse else given
        optimizer.step()
        updated = {("weight", name): parameters[name].detach() for name in step.before}
        values |= {key: wide(value.to("cpu", copy=True)) for key, value in updated.items()}
        yield Computed(values, {key: epsilon(each.dtype) for key, each in (seen | updated).items()}, watch.close())


def epsilon(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0.0
