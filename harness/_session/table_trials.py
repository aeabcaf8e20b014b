"""Holds each line of a backend's capability table against the backend itself."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice

from harness._backends.base import Capability
from harness._draw.strategy import stream
from harness._draw.survey import refusal_survey, survey
from harness._errors import TaskError
from harness._modes import EAGER
from harness._render.program import Program
from harness._session.assumptions import Differs, examine, record, require_right_sum, require_time
from harness._session.bench import Bench
from harness._traits import all_hold

_DRAWS = 20  # for each operation: the surveys leave out the options of a whole case
_MOST_OPERATIONS = 8  # for a line that only allows a refusal


def try_table(bench: Bench) -> None:
    candidates = sorted(_candidates(bench), key=_complexity)
    differences = []
    for capability in bench.backend.capabilities():
        require_time(bench, "the end of the table")
        fitting = [p for p in candidates if all_hold(capability.traits, p.traits[0])]
        try:
            if capability.pattern:
                examine(partial(_try_refusal, capability, fitting), bench)
            else:
                _try_left_out(capability, fitting, bench)
        except TaskError as difference:
            differences.append(difference)
    if differences:
        raise differences[0]


def _candidates(bench: Bench) -> Iterator[Program]:
    size = bench.plan.world_sizes[0]
    for op in bench.catalog.values():
        if op.min_size <= size and bench.executor.has_function(op.function, size):
            space = replace(bench.space(op.name, size), runnable=lambda _: True)
            yield from chain(refusal_survey(space), survey(space, 0), islice(stream(space, op.name), _DRAWS))


def _complexity(program: Program) -> tuple[bool, int, int]:
    assert program.case is not None
    options = len(program.case.options) + len(program.case.calls[0].options)
    return not program.traits[0].isdisjoint({"large", "empty", "scalar"}), options, len(program.traits[0])


def _try_refusal(capability: Capability, fitting: Sequence[Program], bench: Bench) -> str | None:
    """A refusal in words that no line allows is a finding, as in any run."""
    simplest = {p.op: p for p in reversed(fitting) if not bench.executor.cannot_run(p)}
    refused, returned = 0, []
    most = None if capability.always or not capability.traits else _MOST_OPERATIONS
    for program in sorted(simplest.values(), key=_complexity)[:most]:
        if bench.refusals.is_costly(program) or not (judgement := bench.check(program, EAGER)):
            continue
        if judgement.verdict == "unsupported":
            refused += judgement.reason == capability.reason
            require_right_sum(bench, f"after a refused {program.op}")
        elif judgement.verdict == "pass" and not program.must_reject:
            returned.append(program.op)
    if capability.always and returned:
        raise Differs(f"the table says that {capability.reason}, but {returned[0]} took such a call")
    if refused:
        return f"{capability.reason}: {refused} refused, {len(returned)} right"
    record(bench, "note", f"{capability.reason}: " + ("never refused here" if simplest else "no such case runs here"))
    return None


def _try_left_out(capability: Capability, fitting: Sequence[Program], bench: Bench) -> None:
    """One right answer does not show that such cases can be trusted, so it is only noted."""
    if not fitting:
        return record(bench, "note", f"{capability.reason}: no such case runs here")
    blocking = [each for each in bench.backend.capabilities() if each.pattern is None]
    program = min(fitting, key=lambda p: sum(all_hold(each.traits, p.traits[0]) for each in blocking))
    cases = f"cases with {' and '.join(capability.traits)} are left out"
    for mode in bench.plan.modes[:2]:
        judgement = bench.executor.trial_anyway(program, mode)
        if not judgement.is_right:
            bench.pool.refresh()  # it may have written where it should not
            return record(bench, "ok", f"{cases}, and one of {program.op} is `{judgement.verdict}`")
    return record(bench, "note", f"{cases}, though one of {program.op} is right")
