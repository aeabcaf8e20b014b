"""A user's program file, held to its `expected` or else to eager."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path

from harness._errors import TaskError
from harness._families.files import FileFamily, NoReference, Trial, answers, defines, probed
from harness._families.stored import Own, check_world_size
from harness._families.subject import Subject
from harness._judge.errors import raised
from harness._judge.reference import allowing_rounding, from_reference, is_result, why_incomparable
from harness._judge.verdict import Judgement, as_reported, judge
from harness._modes import EAGER
from harness._program.forms import Expectation, Source
from harness._settings import Plan
from harness._worker.outcome import Outcome
from harness._worker.wire import PEER_GONE

_EAGERS_GENERATOR = (EAGER, "dynamo", "aot_eager")  # the modes that draw the random numbers that eager does
_ADAPTER = """
def each_round(rank, device):
    import torch
    torch.manual_seed(rank)
    made = _defined_memory(lambda: inputs(rank, {world_size}, device))
    yield made if isinstance(made, (list, tuple)) else [made]

def observe(program, rank, device, *arguments):
    return _effects(program(*arguments), arguments)
"""
# The workers evaluate the file's `expected`, since it may need their torch.
_EXPECTED_ADAPTER = """
def each_round(rank, device):
    yield []

def observe(program, rank, device):
    return _flatten("result", expected(rank, {world_size}))
"""


@dataclass(frozen=True)
class Script:
    file: str
    source: str
    world_size: int


class Scripts(FileFamily[Script]):
    name, record = "script", Script

    def given(self, plan: Plan) -> Sequence[Script]:
        sources = self.own_files(plan).items()
        return [Script(path, source, size) for size in plan.world_sizes for path, source in sources]

    def vetted(self, case: Script, own: Own) -> Script:
        check_world_size(case.world_size)
        return Script(*self.named(case.file, own), case.world_size)

    def subject(self, case: Script, adapter: str = _ADAPTER) -> Subject:
        """It expects nothing until it is `referenced`."""
        size = case.world_size
        source = Source(case.source + adapter.format(world_size=size), size, path=case.file, traceable=False)
        nothing = Expectation([[{}]] * size, from_oracle=False)
        return Subject(self.name, case, asdict(case), Path(case.file).stem, source, nothing)

    def referenced(self, subject: Subject, plan: Plan, trial: Trial) -> Subject:
        case, stated = subject.case, None
        if defines(case.source, "expected"):
            evaluated = trial(self.subject(case, _EXPECTED_ADAPTER), EAGER)
            if not _returned(evaluated):
                raise _unusable(case, plan, evaluated)
            stated = evaluated.outcome
        eager = trial(subject, EAGER)
        if eager.verdict == "unknown":
            raise _unusable(case, plan, eager)
        if stated or _returned(eager):
            expected = _best_reference(case.world_size, stated, eager)
            if problem := why_incomparable(expected):
                raise TaskError(f"{case.file}: {problem}")
            wide = cache(lambda: allowing_rounding(expected, eager.outcome, probed(subject, "float64", trial).outcome))
            return replace(subject, expected=replace(expected, measured=wide))
        if eager.verdict != "error":
            raise NoReference(EAGER, eager)
        ranks = tuple(rank for rank, error in raised(eager.outcome).items() if not PEER_GONE.search(error["message"]))
        expected = replace(
            subject.expected, must_reject=f"a call that eager rejects ({eager.message})", rejecting=ranks
        )
        invalid = replace(subject, expected=expected)
        if all(as_reported(expected, mode, trial(invalid, mode)).verdict == "pass" for mode in plan.modes):
            raise TaskError(f"{case.file} raises in every mode ({eager.message}); fix it, or give it an `expected`")
        return invalid

    def examine(self, subject: Subject, mode: str, trial: Trial) -> Judgement:
        judgement = trial(subject, mode)
        same_draws = mode in _EAGERS_GENERATOR and not self.is_refereed(subject, judgement)
        draws = answers(probed(subject, "draws", trial)) if judgement.verdict == "wrong" and not same_draws else []
        if draw := next((draw for rank in draws for draw in rank if draw), ""):
            message = (
                f"the values differ, but it draws random numbers ({draw}); "
                "set dropout to 0 for the check, or draw in `inputs`"
            )
            return Judgement("unknown", message, outcome=judgement.outcome)
        return judgement

    def is_refereed(self, subject: Subject, judgement: Judgement) -> bool:
        stated = defines(subject.case.source, "expected")
        if judgement.verdict == "wrong":
            return stated and any(is_result(mismatch.name) for mismatch in judgement.mismatches)
        return stated if judgement.verdict == "pass" else judgement.verdict != "accepted"


def _best_reference(world_size: int, stated: Outcome | None, eager: Judgement) -> Expectation:
    """Eager is a reference for the rest only if its results are right."""
    if stated:
        results_only = from_reference(world_size, stated, None)
        if not _returned(eager) or judge(results_only, eager.outcome, needs_graph=False).verdict != "pass":
            return results_only
    return from_reference(world_size, stated, eager.outcome)


def _returned(judgement: Judgement) -> bool:
    """With no reference yet, a program that returns anything is judged wrong."""
    return judgement.verdict in ("pass", "wrong")


def _unusable(case: Script, plan: Plan, judgement: Judgement) -> TaskError:
    if judgement.outcome.oversized:
        return TaskError(f"{case.file}: {judgement.message}; return less, or use smaller inputs")
    cause = judgement.message.removeprefix("the arguments could not be built: ")
    return TaskError(f"{case.file} failed on import, or in `inputs` or `expected` ({cause}); fix it for {plan.python}")
