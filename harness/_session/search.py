"""The search inside one item: an operation at one world size."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count, islice

from harness._case import Case
from harness._draw.selection import Selector
from harness._draw.strategy import Space, stream
from harness._draw.variants import variants
from harness._modes import EAGER, uses_inductor
from harness._render.builder import render
from harness._render.program import Program
from harness._session.bench import Bench
from harness._session.shares import Allowance, time_share

_LEAST_CHOICE = 24  # candidates to choose a compiled case from
_SCREENING = 40  # eager cases first: they find the loud faults, which compiles can then avoid
_MORE_DATA = 2  # cases through each static graph
_MORE_SHAPES = {"quick": 8, "budget": 48}  # cases through each dynamic graph
_LONGEST_CHARGE = 5.0  # seconds; shrinking a new finding must not starve the mode that found it


def search(bench: Bench, op: str, world_size: int, companions: Sequence[str], allowance: Allowance) -> None:
    backend, plan = bench.backend, bench.plan
    companions = [name for name in companions if name not in bench.out_of_reach]
    space = Space(bench.catalog, op, world_size, backend.dtypes, companions, lambda t: not backend.cannot_run({t}))
    drawn = stream(space, f"{plan.seed} {op} {world_size}")
    if op in bench.out_of_reach:
        program = next(drawn)  # one record of why it is not covered
        for mode in plan.modes:
            bench.check(program, mode)
        return
    part = plan.world_sizes.index(world_size), len(plan.world_sizes)
    selectors = {mode: Selector(partial(_blind, bench, mode), part) for mode in plan.modes if mode != EAGER}
    not_run_eagerly: deque[Case] = deque(maxlen=_LEAST_CHOICE)

    def draw() -> Program | None:
        if program := next(drawn, None):
            for selector in selectors.values():
                selector.offer(program)
        return program

    def next_program(mode: str) -> Program | None:
        if mode == EAGER:
            return render(not_run_eagerly.popleft(), bench.catalog) if not_run_eagerly else draw()
        while len(selectors[mode]) < _LEAST_CHOICE and (program := draw()):
            assert program.case is not None
            not_run_eagerly.append(program.case)
        return render(selectors[mode].take(), bench.catalog) if selectors[mode] else None

    traced = bench.catalog[op].traced
    for mode in _schedule(bench, traced, allowance):
        started = time.monotonic()
        if (chosen := next_program(mode)) is None:
            return
        judgement = bench.check(chosen, mode)
        if mode != EAGER and not chosen.must_reject:
            if not judgement or judgement.verdict != "pass":
                selectors[mode].wasted()
            elif chosen.traceable and backend.reuses_graphs:
                _sweep(bench, chosen, mode, allowance)
        bench.spent[traced, mode] += int(1000 * min(time.monotonic() - started, _LONGEST_CHARGE))


def _sweep(bench: Bench, compiled: Program, mode: str, allowance: Allowance) -> None:
    """Get more out of a graph that is paid for. It stops once variants cause compiles of their own."""
    assert compiled.case is not None
    resized = compiled.dynamic == "automatic" and compiled.case.options.get("reuse") == "sizes"
    resize = compiled.dynamic == "dynamic" or resized
    number = _MORE_SHAPES["budget" if allowance.deadline else "quick"] if resize else _MORE_DATA
    spare_compiles = int(allowance.deadline is not None and not uses_inductor(mode))
    for variant in islice(variants(compiled, bench.catalog, resize=resize), number):
        judgement = bench.check(variant, mode, after=compiled)
        if not judgement or judgement.verdict != "pass" or bench.out_of_time():
            return
        spare_compiles -= judgement.outcome.compiled_anew
        if spare_compiles < 0:
            return


def _schedule(bench: Bench, traced: bool, allowance: Allowance) -> Iterator[str]:
    modes = bench.plan.modes
    if allowance.deadline is None:
        yield from (mode for mode in modes for _ in range(allowance.counts[mode]))
        return
    yield modes[0]  # however late the run is, no item passes without a case
    halfway = (time.time() + allowance.deadline) / 2
    for number in count(1):
        if time.time() >= allowance.deadline:
            return
        # Shares are kept over the whole run, so one mode could otherwise have all of a short item.
        if number < _SCREENING and EAGER in modes and time.time() < halfway:
            yield EAGER
        else:
            yield min(modes, key=lambda mode: bench.spent[traced, mode] / time_share(mode, traced))


def _blind(bench: Bench, mode: str, program: Program) -> bool:
    """Whether a compile would probably be spent on a refusal, a known fault or a fall back to eager."""
    falls_back = not program.traceable and bench.catalog[program.op].traced
    refused = any(map(bench.backend.surely_refuses, program.traits)) or bench.executor.cannot_run(program)
    return bool(refused or falls_back or bench.expected_fault(program, mode, ("error", "hang", "crash", "graph-break")))
