"""Runs a failing case of DTensor's again, to find the steps at which it goes wrong."""

from contextlib import suppress
from dataclasses import dataclass, replace

from harness._families.dtensor.audit import Step, faulty_steps, recorded
from harness._families.dtensor.edits import in_float32
from harness._families.registry import Families
from harness._families.subject import Subject
from harness._modes import EAGER
from harness._run.torchrun import Lost
from harness._trials.executor import Executor
from harness._trials.failure import Failure
from harness._worker.outcome import Outcome

_MOST_STEPS = 60


@dataclass(frozen=True)
class Audit:
    failure: Failure  # in which the steps were seen
    steps: list[Step]


class Auditor:
    def __init__(self, executor: Executor, families: Families) -> None:
        self._executor, self._families = executor, families
        self._last: tuple[Failure, Failure | None, dict[bool, list[Step]]] | None = None

    def audit(self, seen: Failure, *, patient: bool) -> Audit:
        """Unless it is `patient`, it does not wait for other ranks once one has raised, and may miss what came before.

        Another family's failure has no steps, and neither has one that shows only when compiled.
        """
        if not self._families[seen.subject.family].audited:
            return Audit(seen, [])
        if not (self._last and self._last[0] is seen):
            self._last = seen, self._clearest(seen), {}
        _, failure, steps = self._last
        if failure and patient not in steps:
            steps[patient] = self._steps(failure, patient)
        return Audit(failure or seen, steps.get(patient, []))

    def _clearest(self, seen: Failure) -> Failure | None:
        """The failure in eager, and in float32 if it shows there: a coarser dtype blurs which step is wrong."""
        case, failure = seen.subject.case, seen
        if seen.mode != EAGER:
            failure = Failure(seen.subject, EAGER, self._executor.trial(seen.subject, EAGER))
            if failure.judgement.verdict != seen.judgement.verdict:
                return None
        if failure.judgement.verdict == "wrong" and any(each.dtype.endswith("16") for each in case.operands):
            for finer in self._families[seen.subject.family].others(seen.subject, [in_float32(case)]):
                if (judgement := self._executor.trial(finer, EAGER)).verdict == "wrong":
                    return Failure(finer, EAGER, judgement)
        return failure

    def _steps(self, failure: Failure, patient: bool) -> list[Step]:
        subject, verdict = failure.subject, failure.judgement.verdict
        with suppress(Lost):
            if verdict in ("hang", "crash"):
                return self._stalling(subject)
            if verdict in ("wrong", "error"):
                outcome = self._record(subject, most=None, raises=not patient)
                steps = faulty_steps(outcome, subject.world_size)
                if patient and outcome.stuck:  # what came before the error takes every rank's parts
                    steps = [step for step in self._stalling(subject) if step.harm != "stalls"] or steps
                # An error is the fault of the step that raised it, unless another has handed that one nonsense.
                return [s for s in steps if s.harm not in (("value", "copy") if verdict == "error" else ("raises",))]
        return []

    def _stalling(self, subject: Subject) -> list[Step]:
        """Ranks that hang or die send nothing. So they are stopped ever later, until a step leaves them with
        nonsense or does not end."""
        stopped_at: list[Step] = []
        for most in range(_MOST_STEPS):
            outcome = self._record(subject, most=most, raises=False)
            if outcome.stuck or outcome.deaths:
                return [step.stalling() for step in stopped_at]
            steps = faulty_steps(outcome, subject.world_size)
            if nonsense := [step for step in steps if step.harm in ("misfit", "disagree")]:
                return nonsense
            if not (stopped_at := [step for step in steps if step.harm == "raises"]):
                break
        return []

    def _record(self, subject: Subject, *, most: int | None, raises: bool) -> Outcome:
        return self._executor.run_patched(replace(subject, source=recorded(subject.source, most=most, raises=raises)))
