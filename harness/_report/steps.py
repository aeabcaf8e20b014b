"""The errors of training steps as a grid: a row for each layer, and a column for each step."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import log10

from harness._store.records import Error

_DECADES = 3  # a bar spans so many powers of ten on each side of the allowance


@dataclass(frozen=True)
class Cell:
    error: Error

    @property
    def departs(self) -> bool:
        return self.error.error > self.error.allowance

    @property
    def percent(self) -> float:
        """The length of its bar, with the allowance at 50."""
        if not (self.error.error and self.error.allowance):
            return 100 * self.departs
        return 50 + 50 * max(-1, min(1, log10(self.error.error / self.error.allowance) / _DECADES))


@dataclass(frozen=True)
class Grid:
    steps: list[int]
    rows: dict[str, list[Cell | None]]


def grid(errors: Sequence[Error]) -> Grid:
    cells = {(each.layer, each.step): Cell(each) for each in errors}
    steps = sorted({step for _, step in cells})
    return Grid(steps, {layer: [cells.get((layer, step)) for step in steps] for layer, _ in cells})
