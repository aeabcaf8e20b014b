"""The search inside one item: an operation at one world size."""

import time
from collections.abc import Iterator, Sequence
from itertools import chain, islice, takewhile

from harness._draw.selection import Selector
from harness._draw.strategy import stream
from harness._draw.survey import refusal_survey, survey
from harness._draw.variants import variants
from harness._errors import TaskError
from harness._judge.verdict import Judgement
from harness._modes import EAGER, uses_inductor
from harness._render.builder import render
from harness._render.program import Program
from harness._session.bench import Bench
from harness._session.shares import Allowance, time_share

_LEAST_CHOICE = 16  # candidates to choose a compiled case from
_MOST_PASSED_OVER = 60  # foreseen refusals in a row; then the backend takes next to nothing of this operation
_SCREENING = 100  # eager cases first: they find the loud faults, which compiles can then avoid
_LEAST_CHEAP_GRAPHS = 5  # and then one of each mode, even if that takes twice the item's share
_MORE_DATA = 2  # cases through each static graph
# Cases through each dynamic graph. Only Inductor generates loops, whose tails depend on the size.
_MORE_SHAPES = {"quick": 8, "traced": 48, "inductor": 96}


def learn_refusals(bench: Bench, ops: Sequence[str], world_size: int, deadline: float) -> None:
    """Each answer is judged as any case is, so a refusal that the backend's table lacks is a finding."""
    for op in ops:
        for program in refusal_survey(bench.space(op, world_size)) if op not in bench.out_of_reach else ():
            if time.time() > deadline:
                return
            if not bench.refusals.is_costly(program) and (judgement := bench.check(program, EAGER)):
                bench.refusals.learn_surveyed(program, judgement)


def search(bench: Bench, op: str, world_size: int, companions: Sequence[str], allowance: Allowance) -> None:
    backend, plan = bench.backend, bench.plan
    space = bench.space(op, world_size, companions)
    drawn = stream(space, f"{plan.seed} {op} {world_size}")
    if op in bench.out_of_reach:
        program = next(drawn)  # one record of why it is not covered
        for mode in plan.modes:
            bench.check(program, mode)
        return
    part = plan.world_sizes.index(world_size), len(plan.world_sizes)
    if allowance.deadline:
        # In turns while the survey lasts, so that an item with little time has some of each.
        turns = zip(survey(space, plan.seed), drawn, strict=False)
        drawn = _distinct(chain(chain.from_iterable(turns), drawn))
    else:
        drawn = _distinct(chain(survey(space, plan.seed, plan.world_sizes), drawn))
    # Inductor's variants share one, so that they do not compile the same cases.
    selectors = {
        family: Selector(part, uses_inductor(family), bench.compiled[op, family] if allowance.deadline else None)
        for family in dict.fromkeys(_family(mode) for mode in plan.modes if mode != EAGER)
    }

    def screen_one() -> bool:
        """Eager is nearly free, and tells which cases a compile would be wasted on."""
        for program in islice(drawn, _MOST_PASSED_OVER):
            if EAGER not in plan.modes or bench.refusals.worth_running(program):
                break
            offer(program, None)
        else:
            return False
        offer(program, bench.check(program, EAGER) if EAGER in plan.modes else None)
        return True

    def offer(program: Program, judgement: Judgement | None) -> None:
        stopped = judgement is not None and judgement.verdict not in ("pass", "wrong")
        for mode, selector in selectors.items():
            if not bench.refusals.foresees(program, mode):
                selector.offer(program, 0.1 if _blind(bench, mode, program) else 0.3 if stopped else 1.0)

    def compile_one(mode: str) -> bool:
        selector = selectors[_family(mode)]
        while len(selector) < _LEAST_CHOICE and screen_one():
            pass
        if not selector:
            return False
        program = render(selector.take(), bench.catalog)
        judgement = None if bench.refusals.is_costly(program) else bench.check(program, mode)
        if not program.must_reject:
            if not judgement or judgement.verdict != "pass":
                selector.wasted()
            elif program.traceable and backend.reuses_graphs:
                _sweep(bench, program, mode, allowance)
        return True

    traced = bench.catalog[op].traced
    for mode in _schedule(bench, traced, allowance):
        started = bench.clock.searching()
        if not (screen_one() if mode == EAGER else compile_one(mode)):
            return
        while bench.triager.leads:
            bench.check(*bench.triager.leads.pop())
        bench.spent[traced, mode] += int(1000 * (bench.clock.searching() - started))


def _family(mode: str) -> str:
    return "inductor" if uses_inductor(mode) else mode


def _distinct(programs: Iterator[Program]) -> Iterator[Program]:
    seen = set()
    for program in programs:
        if program.id not in seen:
            seen.add(program.id)
            yield program


def _sweep(bench: Bench, compiled: Program, mode: str, allowance: Allowance) -> None:
    """Get more out of a graph that is paid for. It stops once variants cause compiles of their own."""
    assert compiled.case is not None
    resized = compiled.dynamic == "automatic" and compiled.case.options.get("reuse") == "sizes"
    resize = compiled.dynamic == "dynamic" or resized
    depth = "quick" if not allowance.deadline else "inductor" if uses_inductor(mode) else "traced"
    number = _MORE_SHAPES[depth] if resize else _MORE_DATA
    spare_compiles = int(allowance.deadline is not None and not uses_inductor(mode))
    for variant in islice(variants(compiled, bench.catalog, resize=resize), number):
        judgement = bench.check(variant, mode, after=compiled)
        if not judgement or judgement.verdict != "pass" or bench.clock.out_of_time():
            return
        spare_compiles -= judgement.outcome.compiled_anew
        if spare_compiles < 0:
            return


def _schedule(bench: Bench, traced: bool, allowance: Allowance) -> Iterator[str]:
    modes = bench.plan.modes
    if allowance.deadline is None:
        for mode in (each for each in modes for _ in range(allowance.counts[each])):
            if time.time() > allowance.cutoff:
                assert bench.plan.limit is not None
                raise TaskError(
                    f"cases were left out to keep within the quick profile's {bench.plan.limit / 60:g} minutes; "
                    "give the run a --budget"
                )
            yield mode
        return
    started = bench.clock.searching()

    def within(share: float) -> bool:
        assert allowance.deadline is not None
        return bench.clock.searching() - started < share * allowance.seconds and time.time() < allowance.deadline

    yield modes[0]  # however late the run is, no item passes without a case
    yield from takewhile(lambda _: not bench.clock.out_of_time(), [modes[0]] * (allowance.least - 1))
    # Shares are kept over the whole run, so one mode could otherwise have all of a short item.
    yield from takewhile(lambda _: within(0.5), [EAGER] * _SCREENING if EAGER in modes else [])
    compiled = [mode for mode in modes if traced and mode != EAGER and mode == _family(mode)]
    cheap = [mode for mode in compiled if not uses_inductor(mode)] * _LEAST_CHEAP_GRAPHS
    yield from takewhile(lambda _: within(2), [*cheap, *compiled])
    while within(1):
        yield min(modes, key=lambda mode: bench.spent[traced, mode] / time_share(mode, traced))


def _blind(bench: Bench, mode: str, program: Program) -> bool:
    """Whether a compile would probably be spent on a refusal, a known fault or a fall back to eager."""
    falls_back = not program.traceable and bench.catalog[program.op].traced
    refused = any(map(bench.backend.surely_refuses, program.traits)) or bench.executor.cannot_run(program)
    return bool(refused or falls_back or bench.expected_fault(program, mode, ("error", "hang", "crash", "graph-break")))
