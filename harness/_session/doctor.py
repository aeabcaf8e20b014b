"""The items of `conform doctor --deep`, in the order that leaves the least out if time runs short."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, islice

from harness._known.entries import Entry
from harness._modes import EAGER, uses_inductor
from harness._search.draws import space_on, stream
from harness._search.refusals import is_lopsided
from harness._search.scheduler import survey_refusals
from harness._session import assumptions
from harness._session.engine import Engine
from harness._session.table_trials import try_table
from harness._session.witness import run_witness
from harness._settings import Plan

_EAGER_CASES, _CHEAP_GRAPHS = 8, 3  # for each operation; Inductor gets the plain case alone
_MOST_DRAWS = 40
_SURVEY_SECONDS = 60
_Examination = Callable[[Engine], object]


def examinations(plan: Plan, entries: Sequence[Entry]) -> list[tuple[str, _Examination]]:
    return [(name, partial(_in_time, name, action)) for name, action in _listed(plan, entries)]


def _in_time(name: str, action: _Examination, engine: Engine) -> None:
    assumptions.require_time(engine, name)
    action(engine)


def _listed(plan: Plan, entries: Sequence[Entry]) -> Iterator[tuple[str, _Examination]]:
    yield from ((each.__name__, partial(assumptions.examine, each)) for each in assumptions.ALL)
    yield "table", try_table
    yield "refusals", _survey
    for entry in entries:
        if not entry.is_confirmed and entry.witness and entry.covers_place(plan):
            yield entry.id, partial(_confirm, entry)
    yield from ((mode, partial(_each_operation, mode)) for mode in plan.modes)


def _survey(engine: Engine) -> None:
    if engine.executor.backend.costly_groups:
        (family, targets), size = assumptions.operations(engine), engine.plan.world_sizes[0]
        ops = [(family, target) for target in targets]
        engine.run(survey_refusals(ops, size, engine.executor.backend, engine.foresight, time.time() + _SURVEY_SECONDS))


def _confirm(entry: Entry, engine: Engine) -> None:
    tried = run_witness(entry, engine)
    answer = "its example cannot run here" if not tried else "seen" if entry.id in engine.journal.hit else "not seen"
    assumptions.record(engine, "note", f"{entry.title}: {answer}")


def _each_operation(mode: str, engine: Engine) -> None:
    plan, executor, foresight, ran = engine.plan, engine.executor, engine.foresight, 0
    number = 1 if uses_inductor(mode) else _EAGER_CASES if mode == EAGER else _CHEAP_GRAPHS
    family, targets = assumptions.operations(engine)
    for target in targets:
        assumptions.require_time(engine, f"{target.op} in {mode}")
        space = space_on(executor.backend, target.op, plan.world_sizes[0])
        drawn = (
            subject
            for subject in islice(stream(family.cases(space), f"{plan.seed} {target.op} {mode}"), _MOST_DRAWS)
            if not (executor.cannot_run(subject) or foresight.refusals(space.world_size).foresees(subject, mode))
            and not (executor.backend.costly_groups and is_lopsided(subject))
        )
        cases = chain(
            islice(family.refusal_survey(space), 1), drawn if foresight.can_reach(target, space.world_size) else ()
        )
        for subject in islice(cases, max(1, round(number * plan.pace))):
            ran += bool((judgement := engine.check(subject, mode)) and judgement.tried)
    assumptions.record(engine, "note", f"{ran} cases ran in {mode}")
