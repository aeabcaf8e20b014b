"""How a run's effort is shared among its items and modes."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from harness import _weights as weights
from harness._errors import TaskError
from harness._families.base import Target
from harness._modes import EAGER, uses_inductor
from harness._settings import Plan
from harness._triage.clock import Clock

_REPORT_SECONDS = 2  # kept back from the budget


@dataclass(frozen=True)
class Item:
    """The search of one operation at one world size."""

    family: str
    target: Target
    world_size: int


class Shares:
    """Gives each item the modes of its turns, one at a time. `own` are the items of this shard."""

    def __init__(self, plan: Plan, clock: Clock, items: Sequence[Item], own: Sequence[Item]) -> None:
        self._plan, self._clock, self._items, self._own = plan, clock, items, own
        self._size_ends: dict[int, float] = {}
        self.spent: dict[tuple[bool, str], float] = {}  # seconds, by whether Dynamo traces the operation and by mode
        self.ran: Counter[int] = Counter()  # cases, by world size

    def modes(self, item: Item) -> Iterator[str]:
        return self._by_count(item) if self._plan.budget is None else self._by_time(item, self._plan.budget)

    def _by_count(self, item: Item) -> Iterator[str]:
        plan, to_come = self._plan, 1 - (self._own.index(item) + 1) / len(self._own)
        cutoff = plan.started + (plan.limit or math.inf) * (1 - weights.LIMIT_RESERVE * to_come)
        for mode in (each for each in plan.modes for _ in range(self.count(item, each))):
            if plan.limit and time.time() > cutoff:
                raise TaskError(
                    f"cases were left out to keep within the quick profile's {plan.limit / 60:g} minutes; "
                    "give the run a --budget"
                )
            yield mode

    def count(self, item: Item, mode: str) -> int:
        """Its part of the run's cases. Rounding running totals gives small shares their turn too."""
        plan, at, alike = self._plan, self._items.index(item), sum(kind(m) == kind(mode) for m in self._plan.modes)
        parts = [1.0 if each.target.traced else weights.UNTRACED[kind(mode)] for each in self._items]
        unit = plan.pace * weights.QUICK_TOTAL[kind(mode)] / sum(parts) / alike
        phase = plan.world_sizes.index(item.world_size) / len(plan.world_sizes)  # so each size has other operations
        part = round(phase + unit * sum(parts[: at + 1])) - round(phase + unit * sum(parts[:at]))
        return min(round(plan.pace * weights.QUICK_MOST[kind(mode)]), part)

    def _by_time(self, item: Item, budget: float) -> Iterator[str]:
        """A share of what is left, so that time lost to shrinking is made up evenly."""
        plan, clock, now, traced = self._plan, self._clock, time.time(), item.target.traced
        later = self._own[self._own.index(item) :]
        alike = [each for each in later if each.world_size == item.world_size]
        left = plan.started + budget - _REPORT_SECONDS - now
        # Each world size has an end of its own, so that what the small ones overspend does not starve the large.
        end = self._size_ends.setdefault(item.world_size, now + left * _weight(alike) / _weight(later))
        share = (end - now) * min(1.0, plan.jobs * _weight([item]) / _weight(alike))
        triage = min(weights.TRIAGE_RESERVE, clock.triage_seconds / (now - plan.started))
        seconds, started = share * (1 - triage * (1 - share / max(left, 1))), clock.searching()
        least = cases_owed({size: self.ran[size] for size in self._size_ends}, item.world_size, len(alike))

        def within(part: float) -> bool:
            return clock.searching() - started < part * seconds and time.time() < (now + share + end) / 2

        yield plan.modes[0]  # however late the run is, no item passes without a case
        yield from takewhile(lambda _: not clock.out_of_time(), [plan.modes[0]] * (least - 1))
        # Shares are kept over the whole run, so one mode could otherwise have all of a short item.
        yield from takewhile(lambda _: within(0.5), [EAGER] * weights.SCREENING * (EAGER in plan.modes))
        compiled = [mode for mode in plan.modes if traced and mode != EAGER and not mode.startswith("inductor_")]
        cheap = [mode for mode in compiled if not uses_inductor(mode)] * weights.LEAST_CHEAP_GRAPHS
        yield from takewhile(lambda _: within(weights.OVERDRAFT), [*cheap, *compiled])
        while within(1):
            yield min(plan.modes, key=lambda mode: self.spent.get((traced, mode), 0.0) / _time_share(mode, traced))


def cases_owed(cases: Mapping[int, int], world_size: int, items_left: int) -> int:
    """An item's part of what its world size lacks, against the sizes before it. One slow case can use up its time."""
    earlier = [count for size, count in cases.items() if size != world_size]
    lacking = weights.LEAST_OF_MEAN * sum(earlier) / max(1, len(earlier)) - cases.get(world_size, 0)
    return max(0, math.ceil(lacking / items_left))


def kind(mode: str) -> str:
    return EAGER if mode == EAGER else "inductor" if uses_inductor(mode) else "traced"


def _weight(items: Sequence[Item]) -> float:
    """A case costs more with each rank, and every world size should get about as many."""
    return sum((1 + item.world_size) * (weights.TRACED_TIME if item.target.traced else 1.0) for item in items)


def _time_share(mode: str, traced: bool) -> float:
    return weights.TIME[traced][kind(mode)] * (weights.VARIANT_TIME if mode.startswith("inductor_") else 1)
