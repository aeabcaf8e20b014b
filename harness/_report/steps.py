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
    headings: list[str]
    rows: dict[str, list[Cell | None]]


def grid(errors: Sequence[Error]) -> Grid:
    """Outputs come before the gradients and weights of their step."""
    cells = {(each.layer, each.step, not each.output): Cell(each) for each in errors}
    columns = sorted({key[1:] for key in cells})
    headings = [(f"step {step}" if step else "at the start") + ", outputs" * (not own) for step, own in columns]
    return Grid(headings, {layer: [cells.get((layer, *column)) for column in columns] for layer, *_ in cells})
