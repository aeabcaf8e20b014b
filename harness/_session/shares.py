"""How a run's effort is shared among its items and modes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from harness._modes import EAGER, uses_inductor

# A run without a budget: cases for the whole run, and the most for one item, by kind of mode.
_QUICK_TOTAL = {"eager": 2800, "traced": 160, "inductor": 14}
_QUICK_MOST = {"eager": 160, "traced": 30, "inductor": 8}
# What Dynamo does not trace runs in eager whatever the mode, so it gets this much of a traced item's cases.
_UNTRACED = {"eager": 0.8, "traced": 0.06, "inductor": 0.04}
# A run with a budget: shares of an item's time, by whether Dynamo traces its operation.
_TIME = {
    True: {"eager": 0.16, "traced": 0.48, "inductor": 0.36},
    False: {"eager": 0.8, "traced": 0.15, "inductor": 0.05},
}
_VARIANT_SHARE = 1 / 4  # of plain Inductor's, for each of its variants
_LEAST_OF_MEAN = 0.7
TRACED_WEIGHT = 5.0  # a traced item's time, as a multiple of another's


@dataclass(frozen=True)
class Allowance:
    """A number of cases for each mode, cut short at `cutoff`; or else seconds of search, with a deadline that also
    counts triage."""

    counts: Mapping[str, int] = field(default_factory=dict)
    cutoff: float = math.inf
    seconds: float = 0.0
    deadline: float | None = None
    least: int = 0  # cases that it runs even past its deadline


def quick_counts(modes: Sequence[str], traced: Sequence[bool], at: int, pace: float) -> dict[str, int]:
    """Item `at`'s part of the run's cases. Rounding running totals gives small shares their turn too."""
    counts = {}
    for mode in modes:
        kind = _kind(mode)
        weights = [1.0 if each else _UNTRACED[kind] for each in traced]
        unit = pace * _QUICK_TOTAL[kind] / sum(weights) / sum(_kind(other) == kind for other in modes)
        part = round(unit * sum(weights[: at + 1])) - round(unit * sum(weights[:at]))
        counts[mode] = min(round(pace * _QUICK_MOST[kind]), part)
    return counts


def size_weight(world_size: int) -> float:
    """A world size's time. A case costs more with each rank, and every size should get about as many."""
    return 1.0 + world_size


def cases_owed(cases: Mapping[int, int], world_size: int, items_left: int) -> int:
    """An item's part of what its world size lacks, against the sizes before it. One slow case can use up its time."""
    earlier = [count for size, count in cases.items() if size != world_size]
    lacking = _LEAST_OF_MEAN * sum(earlier) / max(1, len(earlier)) - cases.get(world_size, 0)
    return max(0, math.ceil(lacking / items_left))


def time_share(mode: str, traced: bool) -> float:
    return _TIME[traced][_kind(mode)] * (_VARIANT_SHARE if mode.startswith("inductor_") else 1)


def _kind(mode: str) -> str:
    return EAGER if mode == EAGER else "inductor" if uses_inductor(mode) else "traced"
