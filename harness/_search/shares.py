"""How a run's effort is shared among its items and modes."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from harness import _weights as weights
from harness._backends import make_backend
from harness._errors import TaskError
from harness._families.base import Target
from harness._modes import EAGER, uses_inductor
from harness._settings import Plan
from harness._triage.clock import Clock

_REPORT_SECONDS = 2  # kept back from the budget


@dataclass(frozen=True)
class Item:
    """The search of one operation at one world size, or of the `pool` that it stands for."""

    family: str
    target: Target
    world_size: int
    pool: tuple[str, ...] = ()


class Shares:
    """Gives each item the modes of its turns, one at a time. `own` are the items of this shard."""

    def __init__(self, plan: Plan, clock: Clock, items: Sequence[Item], own: Sequence[Item]) -> None:
        self._plan, self._clock, self._items, self._own = plan, clock, items, own
        self._size_ends: dict[int, float] = {}
        self.spent: dict[tuple[str, str], float] = {}  # seconds, by effort and mode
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
        if item.target.long:
            graphs = plan.pace * weights.QUICK_LONG[kind(mode)] * _long_part(item.world_size, plan.world_sizes)
            return math.ceil(graphs) * (mode in modes_for(item, plan))
        if item.pool:
            pooled = sum(len(each.pool) for each in self._items)
            each_op = min(weights.QUICK_POOLED[kind(mode)] / pooled, weights.QUICK_MOST[kind(mode)])
            before = sum(len(each.pool) for each in self._items[:at])
            ends = [round(plan.pace * each_op * ops) for ops in (before, before + len(item.pool))]
            return (ends[1] - ends[0]) * (mode in modes_for(item, plan))
        parts = [
            {"long": 0.0, "pooled": 0.0, "traced": 1.0}.get(effort(e.target), weights.UNTRACED[kind(mode)])
            for e in self._items
        ]
        unit = plan.pace * weights.QUICK_TOTAL[kind(mode)] / sum(parts) / alike
        phase = plan.world_sizes.index(item.world_size) / len(plan.world_sizes)  # so each size has other operations
        part = round(phase + unit * sum(parts[: at + 1])) - round(phase + unit * sum(parts[:at]))
        return min(round(plan.pace * weights.QUICK_MOST[kind(mode)]), part)

    def _by_time(self, item: Item, budget: float) -> Iterator[str]:
        """A share of what is left, so that time lost to shrinking is made up evenly."""
        plan, clock, now, traced = self._plan, self._clock, time.time(), effort(item.target) == "traced"
        later = self._own[self._own.index(item) :]
        alike = [each for each in later if each.world_size == item.world_size]
        left = plan.started + budget - _REPORT_SECONDS - now
        # Each world size has an end of its own, so that what the small ones overspend does not starve the large.
        end = self._size_ends.setdefault(item.world_size, now + left * self._weight(alike) / self._weight(later))
        share = (end - now) * min(1.0, plan.jobs * self._weight([item]) / self._weight(alike))
        triage = min(weights.TRIAGE_RESERVE, clock.triage_seconds / (now - plan.started))
        seconds, started = share * (1 - triage * (1 - share / max(left, 1))), clock.searching()
        least = cases_owed({size: self.ran[size] for size in self._size_ends}, item.world_size, len(alike))

        def within(part: float) -> bool:
            return clock.searching() - started < part * seconds and time.time() < (now + share + end) / 2

        yield plan.modes[0]  # however late the run is, no item passes without a case
        if item.target.long or item.pool:
            yield from takewhile(lambda _: within(1), self._by_shares(item))
            return
        yield from takewhile(lambda _: not clock.out_of_time(), [plan.modes[0]] * (least - 1))
        # Shares are kept over the whole run, so one mode could otherwise have all of a short item.
        yield from takewhile(lambda _: within(0.5), [EAGER] * weights.SCREENING * (EAGER in plan.modes))
        compiled = [mode for mode in plan.modes if traced and mode != EAGER and not mode.startswith("inductor_")]
        cheap = [mode for mode in compiled if not uses_inductor(mode)] * weights.LEAST_CHEAP_GRAPHS
        yield from takewhile(lambda _: within(weights.OVERDRAFT), [*cheap, *compiled])
        yield from takewhile(lambda _: within(1), self._by_shares(item))

    def _by_shares(self, item: Item) -> Iterator[str]:
        key, modes = effort(item.target), modes_for(item, self._plan)
        while True:
            yield min(modes, key=lambda mode: self.spent.get((key, mode), 0.0) / _time_share(mode, key))

    def _weight(self, items: Sequence[Item]) -> float:
        """A case costs more with each rank, and every world size should get about as many."""
        sizes = self._plan.world_sizes

        def weight(item: Item) -> float:
            if item.target.long:
                return weights.LONG_TIME * sum(1 + size for size in sizes) * _long_part(item.world_size, sizes)
            if item.pool:
                crowded = math.pow(min(1.0, weights.MESH_RANKS / item.world_size), weights.LONG_FALL)
                return (1 + item.world_size) * weights.POOLED_TIME * len(item.pool) * crowded
            return (1 + item.world_size) * (weights.TRACED_TIME if item.target.traced else 1.0)

        return sum(map(weight, items))


def cases_owed(cases: Mapping[int, int], world_size: int, items_left: int) -> int:
    """An item's part of what its world size lacks, against the sizes before it. One slow case can use up its time."""
    earlier = [count for size, count in cases.items() if size != world_size]
    lacking = weights.LEAST_OF_MEAN * sum(earlier) / max(1, len(earlier)) - cases.get(world_size, 0)
    return max(0, math.ceil(lacking / items_left))


def kind(mode: str) -> str:
    return EAGER if mode == EAGER else "inductor" if uses_inductor(mode) else "traced"


def effort(target: Target) -> str:
    return "long" if target.long else "pooled" if target.pooled else "traced" if target.traced else "untraced"


def _long_part(world_size: int, sizes: Sequence[int]) -> float:
    """Long programs go mostly to the small sizes: every rank compiles them, and passes do the same at any size."""
    parts = {size: math.pow(size if size > 1 else weights.LONE_RANK_AS, -weights.LONG_FALL) for size in sizes}
    return parts[world_size] / sum(parts.values())


def modes_for(item: Item, plan: Plan) -> list[str]:
    """A long program brings its own reordering passes, and each case that it compiles runs in eager first."""
    spare = {EAGER} if item.target.long else set()
    if "inductor" in plan.modes and (item.target.long or item.target.pooled):  # DTensor's have little to reorder
        spare.add("inductor_reorder")
    backend = make_backend(plan.device, plan.backend).at(item.world_size)
    return [mode for mode in plan.modes if mode not in spare and backend.has_mode(mode)] or plan.modes


def _time_share(mode: str, effort: str) -> float:
    return weights.TIME[effort][kind(mode)] * (weights.VARIANT_TIME if mode.startswith("inductor_") else 1)
