"""Holds each line of a backend's capability table against the backend itself."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice

from harness._backends.base import Capability
from harness._errors import TaskError
from harness._families.base import Space
from harness._families.subject import Subject
from harness._modes import EAGER
from harness._patterns import all_hold
from harness._search.draws import stream
from harness._session.assumptions import Differs, examine, operations, record, require_right_sum, require_time
from harness._session.engine import Engine

_DRAWS = 20  # for each operation: the surveys leave out the options of a whole case
_MOST_OPERATIONS = 8  # for a line that only allows a refusal


def try_table(engine: Engine) -> None:
    candidates = sorted(_candidates(engine), key=_complexity)
    differences = []
    for capability in engine.executor.backend.capabilities():
        require_time(engine, "the end of the table")
        fitting = [p for p in candidates if all_hold(capability.traits, p.traits[0])]
        try:
            if capability.pattern:
                examine(partial(_try_refusal, capability, fitting), engine)
            else:
                _try_left_out(capability, fitting, engine)
        except TaskError as difference:
            differences.append(difference)
    if differences:
        raise differences[0]


def _candidates(engine: Engine) -> Iterator[Subject]:
    (family, targets), size = operations(engine), engine.plan.world_sizes[0]
    for target in (target for target in targets if engine.executor.has_function(target.function, size)):
        space = Space(target.op, size, engine.executor.backend.dtypes)
        yield from chain(family.refusal_survey(space), family.survey(space, 0))
        yield from islice(stream(family.cases(space), target.op), _DRAWS)


def _complexity(subject: Subject) -> tuple[bool, int, int]:
    options = len(subject.case.options) + len(subject.case.calls[0].options)
    return not subject.traits[0].isdisjoint({"large", "empty", "scalar"}), options, len(subject.traits[0])


def _try_refusal(capability: Capability, fitting: Sequence[Subject], engine: Engine) -> str | None:
    """A refusal in words that no line allows is a finding, as in any run."""
    simplest = {p.op: p for p in reversed(fitting) if not engine.executor.cannot_run(p)}
    refused, returned = 0, []
    most = None if capability.always or not capability.traits else _MOST_OPERATIONS
    for subject in sorted(simplest.values(), key=_complexity)[:most]:
        refusals = engine.foresight.refusals(subject.world_size)
        if refusals.is_costly(subject) or not (judgement := engine.check(subject, EAGER)):
            continue
        if judgement.verdict == "unsupported":
            refused += judgement.reason == capability.reason
            require_right_sum(engine, f"after a refused {subject.op}")
        elif judgement.verdict == "pass" and not subject.expected.must_reject:
            returned.append(subject.op)
    if capability.always and returned:
        raise Differs(f"the table says that {capability.reason}, but {returned[0]} took such a call")
    if refused:
        return f"{capability.reason}: {refused} refused, {len(returned)} right"
    record(engine, "note", f"{capability.reason}: " + ("never refused here" if simplest else "no such case runs here"))
    return None


def _try_left_out(capability: Capability, fitting: Sequence[Subject], engine: Engine) -> None:
    """One right answer does not show that such cases can be trusted, so it is only noted."""
    if not fitting:
        return record(engine, "note", f"{capability.reason}: no such case runs here")
    blocking = [each for each in engine.executor.backend.capabilities() if each.pattern is None]
    subject = min(fitting, key=lambda p: sum(all_hold(each.traits, p.traits[0]) for each in blocking))
    cases = f"cases with {' and '.join(capability.traits)} are left out"
    for mode in engine.plan.modes[:2]:
        judgement = engine.executor.trial_anyway(subject, mode)
        if not judgement.is_right:
            engine.executor.pool.refresh()  # it may have written where it should not
            return record(engine, "ok", f"{cases}, and one of {subject.op} is `{judgement.verdict}`")
    return record(engine, "note", f"{cases}, though one of {subject.op} is right")
