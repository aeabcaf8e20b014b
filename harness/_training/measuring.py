"""Holds every loss, gradient and weight that the ranks recorded against one process."""

from collections.abc import Sequence
from typing import Any

import torch

from harness._training.comparison import Comparison
from harness._training.file import TrainingFile, Unjudgeable
from harness._training.layers import first_departure
from harness._training.measures import Measured, Measures
from harness._training.reference import Computed, epsilon, one_process
from harness._training.trajectory import Trajectory

_PROBES = 12  # at most; they are made only while something seems to depart


def measure(file: TrainingFile, records: Sequence[Sequence[bytes]], watched: int = 0) -> Measures:
    """`records` are by rank, then by step. Raises Unjudgeable."""
    with torch.compiler.set_stance("force_eager"):
        trajectory = Trajectory(records)
        _check_all_are_held(file, trajectory)
        reference = _Reference(file, trajectory, watched)
        compared = reference.compare(late=False)
        off = [each for each in _first_departing(compared) if each.kind != "weight"]
        in_optimizer = any(step.late is not step.gradients for step in trajectory.steps)
        if off and in_optimizer and all(each.replicas_differ for each in off):
            late = reference.compare(late=True)
            compared = late if len(_first_departing(late)) < len(off) else compared
        module, outputs = reference.modules()
    values = [each.measured(trajectory.world_size) for each in compared]
    return Measures(values=values, outputs=outputs, module=module, precision=reference.precision)


def _check_all_are_held(file: TrainingFile, trajectory: Trajectory) -> None:
    model = file.model()
    held = {id(model.get_parameter(name)) for name in trajectory.steps[0].before}
    if absent := [name for name, parameter in model.named_parameters() if id(parameter) not in held]:
        raise Unjudgeable(f"no rank has the parameter {absent[0]} after `parallelize`; keep it, under that name")


def _first_departing(compared: Sequence[Comparison]) -> list[Comparison]:
    departing = [each for each in compared if each.departs]
    return [each for each in departing if each.step == departing[0].step]


class _Reference:
    def __init__(self, file: TrainingFile, trajectory: Trajectory, watched: int) -> None:
        self._file, self._trajectory, self._watched = file, trajectory, watched
        own = max(trajectory.dtypes.values(), key=epsilon)
        declared = {*trajectory.precisions, file.names.get("mixed_precision") or own}
        self._narrow = sorted((dtype for dtype in declared if epsilon(dtype) > epsilon(own)), key=epsilon)
        self.precision = str([own, *self._narrow][-1]).removeprefix("torch.")
        self._exact: list[Computed] = []
        self._rounded: list[Computed] = []

    def compare(self, *, late: bool) -> list[Comparison]:
        trajectory, start = self._trajectory, self._trajectory.steps[0].before
        try:
            self._exact = self._run(torch.float64, late)
        except RuntimeError:  # the model names a dtype of its own somewhere
            self._exact = self._run(None, late)
        compared = [Comparison(0, "weight", name, start[name], trajectory.initial[name]) for name in start]
        plain = self._run(None, late)
        for number, (exact, own) in enumerate(zip(self._exact, plain, strict=True), 1):
            if not all(value.isfinite().all() for each in (exact, own) for value in each.values.values()):
                unspoilt = [key for key in own.values if key[0] != "weight"]  # updates take the ranks' gradients
                finite = all(each.values[key].isfinite().all() for each in (exact, own) for key in unspoilt)
                compared += self._comparisons(number, exact, unspoilt if finite else [], late)
                self._allow(compared, plain, late)
                if _first_departing(compared):
                    return compared
                raise Unjudgeable(
                    f"one process gives NaN or infinity in step {number}; lower the learning rate or widen the dtype"
                )
            compared += self._comparisons(number, exact, list(exact.values), late)
        self._allow(compared, plain, late)
        return compared

    def modules(self) -> tuple[Measured | None, list[Measured]]:
        if not (step := self._watched):
            return None, []
        seen, exact, rounded = self._trajectory.steps[step - 1], self._exact[step - 1], self._rounded[step - 1]
        return first_departure(step, seen.batch, seen.modules, exact.modules, rounded.modules)

    def _run(self, dtype: Any, late: bool, probe: int = 0) -> list[Computed]:
        watched = 0 if probe else self._watched
        return list(one_process(self._file, self._trajectory.steps, dtype, late=late, probe=probe, watched=watched))

    def _comparisons(self, number: int, exact: Computed, keys: list[tuple[str, str]], late: bool) -> list[Comparison]:
        step = self._trajectory.steps[number - 1]
        seen = {
            "loss": {"": [torch.stack(step.losses).mean()]},
            "gradient": step.late if late else step.gradients,
            "weight": step.after,
        }
        made, on_cpu = [], self._file.device.type == "cpu"
        for kind, name in keys:
            before = step.before[name][0] if kind == "weight" else None
            made.append(Comparison(number, kind, name, seen[kind][name], exact.values[kind, name], before, on_cpu))
        return made

    def _allow(self, compared: list[Comparison], plain: list[Computed], late: bool) -> None:
        for probe in range(_PROBES + 1):
            departing = _first_departing(compared)
            if probe and (not departing or departing[0].step == 0):
                return
            for dtype in (None, *self._narrow):
                computed = self._run(dtype, late, probe) if dtype or probe else plain
                self._rounded = self._rounded if probe else computed
                # Under mixed precision the weights are still updated in their own dtype.
                for each in (each for each in compared if each.step and not (dtype and each.kind == "weight")):
                    key, step = (each.kind, each.name), computed[each.step - 1]
                    each.allow(step.values[key], step.epsilons[key])
