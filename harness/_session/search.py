"""The search inside one item: an operation at one world size."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count

from harness._draw.selection import Selector
from harness._draw.strategy import Space, draw_programs
from harness._modes import EAGER, uses_inductor
from harness._render.program import Program
from harness._session.bench import Bench

_BATCH = 24
_LEAST_CHOICE = 16  # candidates to choose a compiled case from

# A run without a budget: cases for the whole run, and the most for one item, by kind of mode.
_QUICK_TOTAL = {"eager": 1500, "traced": 100, "inductor": 18}
_QUICK_MOST = {"eager": 160, "traced": 30, "inductor": 8}
# A run with one: shares of the time. What Dynamo does not trace runs in eager whatever the mode.
_SHARES = {
    True: {"eager": 0.2, "traced": 0.4, "inductor": 0.4},
    False: {"eager": 0.7, "traced": 0.24, "inductor": 0.06},
}


@dataclass(frozen=True)
class Allowance:
    """Either a deadline, or a number of cases for each mode."""

    deadline: float | None
    counts: Mapping[str, int]


def _kind(mode: str) -> str:
    return EAGER if mode == EAGER else "inductor" if uses_inductor(mode) else "traced"


def quick_counts(modes: Sequence[str], traced: Sequence[bool], at: int, pace: float) -> dict[str, int]:
    """Item `at`'s part of the run's cases. Rounding running totals gives small shares their turn too."""
    counts = {}
    for mode in modes:
        kind = _kind(mode)
        weights = [1.0 if each else {"eager": 0.6, "traced": 0.15, "inductor": 0.04}[kind] for each in traced]
        unit = pace * _QUICK_TOTAL[kind] / sum(weights) / sum(_kind(other) == kind for other in modes)
        counts[mode] = min(
            round(pace * _QUICK_MOST[kind]), round(unit * sum(weights[: at + 1])) - round(unit * sum(weights[:at]))
        )
    return counts


def search(bench: Bench, op: str, world_size: int, companions: Sequence[str], allowance: Allowance) -> None:
    backend, modes = bench.backend, bench.plan.modes
    space = Space(bench.catalog, op, world_size, backend.dtypes, companions, lambda t: not backend.cannot_run({t}))
    if backend.cannot_run({f"op={op}"}):
        for program in draw_programs(space, 1, ""):  # one record of why it is not covered
            for mode in modes:
                bench.check(program, mode)
        return
    batches = _batches(space, bench.plan.seed)
    waiting: list[Program] = []
    selectors = {mode: Selector(partial(_blind, bench, mode)) for mode in modes if mode != EAGER}

    def next_program(mode: str) -> Program | None:
        queue = waiting if mode == EAGER else selectors[mode]
        while len(queue) < (1 if mode == EAGER else _LEAST_CHOICE) and (batch := next(batches, None)):
            waiting[:] = [*waiting[-4 * _BATCH :], *batch]
            for selector in selectors.values():
                selector.offer(batch)
        return None if not queue else waiting.pop(0) if mode == EAGER else selectors[mode].take()

    traced = bench.catalog[op].traced
    for mode in _schedule(bench, traced, allowance):
        started = time.monotonic()
        if (chosen := next_program(mode)) is None:
            return
        bench.check(chosen, mode)
        # Shrinking a new finding is charged to no mode, or it would starve the one that found it.
        bench.spent[traced, mode] += int(1000 * min(time.monotonic() - started, 5))


def _schedule(bench: Bench, traced: bool, allowance: Allowance) -> Iterator[str]:
    modes = bench.plan.modes
    if allowance.deadline is None:
        yield from (mode for mode in modes for _ in range(allowance.counts[mode]))
        return
    # Inductor's variants get a third of what plain Inductor gets.
    shares = {m: _SHARES[traced][_kind(m)] / (3 if m.startswith("inductor_") else 1) for m in modes}
    yield modes[0]  # however late the run is, no item passes without a case
    for number in count(1):
        if time.time() >= allowance.deadline:
            return
        # Shares are kept over the whole run, so one mode could otherwise have all of a short item.
        screening = number < _BATCH // 2 and EAGER in modes
        yield EAGER if screening else min(modes, key=lambda mode: bench.spent[traced, mode] / shares[mode])


def _batches(space: Space, seed: int) -> Iterator[list[Program]]:
    """Cases not drawn before. It ends when the space seems to be used up."""
    seen: set[str] = set()
    for number in count():
        drawn = draw_programs(space, _BATCH, f"{seed} {space.op} {space.world_size} {number}")
        if not (fresh := [program for program in drawn if program.id not in seen]):
            return
        seen.update(program.id for program in fresh)
        yield fresh


def _blind(bench: Bench, mode: str, program: Program) -> bool:
    """Whether a compile would probably be spent on a refusal, a known fault or a fall back to eager."""
    lacking = any("dtype=int16" in traits for traits in program.traits) or bench.executor.cannot_run(program)
    falls_back = not program.traceable and bench.catalog[program.op].traced
    return bool(lacking or falls_back or bench.expected_fault(program, mode, ("error", "hang", "crash", "graph-break")))
