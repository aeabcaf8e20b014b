"""One quantity of one step beside its value in float64: the error, the allowance, and the shape of a mistake."""

from dataclasses import dataclass

import torch

from harness._training.measures import Measured

MULTIPLE = 4  # of the largest error that one process makes


def sizes(tensor: torch.Tensor) -> torch.Tensor:
    """The norm shows an error that is spread out, and the largest element one that is not."""
    flat = torch.cat([tensor.flatten().abs(), torch.zeros(1, dtype=torch.float64)])
    return torch.stack([flat.norm(), flat.max()]).nan_to_num(torch.inf, torch.inf)


def divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


@dataclass
class Comparison:
    step: int
    kind: str
    name: str
    copies: list[torch.Tensor]
    exact: torch.Tensor
    before: torch.Tensor | None = None  # a weight's, before its update
    repeatable: bool = True  # the device gives the same bits for the same work, so replicas have no cause to differ

    def __post_init__(self) -> None:
        self.error = torch.stack([sizes(copy - self.exact) for copy in self.copies]).amax(0)
        self.spread = torch.stack([sizes(copy - self.copies[0]) for copy in self.copies]).amax(0)
        self.rounding = self.one_rounding = torch.zeros(2, dtype=torch.float64)

    def allow(self, value: torch.Tensor, epsilon: float) -> None:
        """Take in what one process gave. It may have hit the exact value by luck, so one rounding is the least."""
        if bool((error := sizes(value - self.exact)).isfinite().all()):
            operands = self.exact.abs() if self.before is None else self.exact.abs().maximum(self.before.abs())
            self.one_rounding = self.one_rounding.maximum(epsilon / 2 * sizes(operands))
            self.rounding = torch.stack([self.rounding, error, self.one_rounding]).amax(0)

    @property
    def departs(self) -> bool:
        return bool((self.error > MULTIPLE * self.rounding).any()) or self.replicas_differ

    @property
    def replicas_differ(self) -> bool:
        return len(self.copies) > 1 and bool((self.spread > self._allowed_spread).any())

    @property
    def _allowed_spread(self) -> torch.Tensor:
        return MULTIPLE * (self.one_rounding if self.repeatable else 2 * self.rounding)

    def measured(self, world_size: int) -> Measured:
        error, allowance, scale = self.error, MULTIPLE * self.rounding, sizes(self.exact)
        if self.replicas_differ and not (error > allowance).any():
            error, allowance = self.spread, self._allowed_spread
        at = int((error / allowance).nan_to_num(0, torch.inf).argmax())
        unit = float(scale[at]) or 1.0
        return Measured(
            step=self.step,
            kind=self.kind,
            name=self.name,
            error=float(error[at]) / unit,
            allowance=float(allowance[at]) / unit,
            shape=self._shape(world_size) if self.departs else "",
        )

    def _near(self, value: torch.Tensor, wanted: torch.Tensor) -> bool:
        return bool((sizes(value - wanted) <= MULTIPLE * self.rounding).all())

    def _shape(self, world_size: int) -> str:
        if not all(copy.isfinite().all() for copy in self.copies):
            return "NaN or infinite" if self.step else "in part on no rank"
        start = 0 if self.before is None else self.before
        seen, wanted = [copy - start for copy in self.copies], self.exact - start
        if not any(each.any() for each in seen):
            return "missing" if self.before is None else "never updated"
        if self.replicas_differ:
            mean = torch.stack(seen).mean(0)
            summed = any(self._near(mean * count, wanted) for count in divisors(len(seen)))
            own = summed and self.kind == "gradient" and not self._near(seen[0], wanted)
            return "never reduced" if own else "different between replicas"
        ratio = float((seen[0] * wanted.conj()).real.sum() / wanted.abs().square().sum())
        subject = "" if self.before is None else "updated by a step that is "
        for count in divisors(world_size)[1:] if self.step else ():
            for factor, way in ((count, "large"), (1 / count, "small")):
                if abs(ratio / factor - 1) < 0.1 and self._near(seen[0] / max(factor, 1), wanted * min(factor, 1)):
                    return f"{subject}exactly {count} times too {way}" + " (the world size)" * (count == world_size)
        if wanted.numel() > 1 and self.step and ratio and self._near(seen[0] / ratio, wanted):
            return f"{subject}{ratio:.{3 if abs(ratio - 1) > 0.05 else 7}g} times the right one"
        return ""
