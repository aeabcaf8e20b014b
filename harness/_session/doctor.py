"""The items of `conform doctor --deep`, in the order that leaves the least out if time runs short."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, islice

from harness._draw.strategy import stream
from harness._draw.survey import refusal_survey
from harness._modes import EAGER, uses_inductor
from harness._session import assumptions
from harness._session.bench import Bench
from harness._session.refusals import is_lopsided
from harness._session.search import learn_refusals
from harness._session.table_trials import try_table
from harness._session.witness import run_witness
from harness._settings import Plan
from harness._triage.known import Entry

_EAGER_CASES, _CHEAP_GRAPHS = 8, 3  # for each operation; Inductor gets the plain case alone
_MOST_DRAWS = 40
_SURVEY_SECONDS = 60
_Examination = Callable[[Bench], object]


def examinations(plan: Plan, entries: Sequence[Entry]) -> list[tuple[str, _Examination]]:
    return [(name, partial(_in_time, name, action)) for name, action in _listed(plan, entries)]


def _in_time(name: str, action: _Examination, bench: Bench) -> None:
    assumptions.require_time(bench, name)
    action(bench)


def _listed(plan: Plan, entries: Sequence[Entry]) -> Iterator[tuple[str, _Examination]]:
    yield from ((each.__name__, partial(assumptions.examine, each)) for each in assumptions.ALL)
    yield "table", try_table
    yield "refusals", _survey
    for entry in entries:
        if entry.unconfirmed and entry.covers_place(plan):
            yield entry.id, partial(_confirm, entry)
    yield from ((mode, partial(_each_operation, mode)) for mode in plan.modes)


def _survey(bench: Bench) -> None:
    if bench.backend.costly_groups:
        size = bench.plan.world_sizes[0]
        learn_refusals(bench, _operations(bench), size, time.time() + _SURVEY_SECONDS)


def _confirm(entry: Entry, bench: Bench) -> None:
    tried = run_witness(entry, bench)
    answer = "its witness cannot run here" if not tried else "seen" if entry.id in bench.hit else "not seen"
    assumptions.record(bench, "note", f"{entry.title}: {answer}")


def _operations(bench: Bench) -> list[str]:
    return [op.name for op in bench.catalog.values() if op.min_size <= bench.plan.world_sizes[0]]


def _each_operation(mode: str, bench: Bench) -> None:
    plan, ran = bench.plan, 0
    number = 1 if uses_inductor(mode) else _EAGER_CASES if mode == EAGER else _CHEAP_GRAPHS
    for op in _operations(bench):
        assumptions.require_time(bench, f"{op} in {mode}")
        space = bench.space(op, plan.world_sizes[0])
        drawn = (
            program
            for program in islice(stream(space, f"{plan.seed} {op} {mode}"), _MOST_DRAWS)
            if not (bench.executor.cannot_run(program) or bench.refusals.foresees(program, mode))
            and not (bench.backend.costly_groups and is_lopsided(program))
        )
        cases = chain(islice(refusal_survey(space), 1), drawn if op not in bench.out_of_reach else ())
        for program in islice(cases, max(1, round(number * bench.backend.pace))):
            ran += bool((judgement := bench.check(program, mode)) and judgement.tried)
    assumptions.record(bench, "note", f"{ran} cases ran in {mode}")
