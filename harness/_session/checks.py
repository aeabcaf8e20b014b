"""Checks files: every one is judged and its verdicts are told, and only then are the failures looked into."""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from harness._errors import TaskError
from harness._families.files import FileFamily, NoReference, Trial
from harness._families.subject import Subject
from harness._judge.verdict import Judgement, as_reported, undecided
from harness._known.decision import Decider, Decision
from harness._known.faults import KnownFaults
from harness._modes import EAGER
from harness._session.journal import Journal
from harness._settings import Plan, shipped_plans
from harness._store.records import Note
from harness._triage.dossier import Dossiers
from harness._triage.inquiry import Inquiry
from harness._trials.executor import Executor
from harness._trials.failure import Failure

TRIAGE_SECONDS = 60.0  # for all files, unless `check` has a --budget
_SHOWN_BREAKS = 5


class _OutOfTime(Exception):
    pass


class Checks:
    def __init__(
        self, plan: Plan, executor: Executor, journal: Journal, known: KnownFaults, decider: Decider, dossiers: Dossiers
    ) -> None:
        self._plan, self._executor, self._journal = plan, executor, journal
        self._known, self._decider, self._dossiers = known, decider, dossiers
        self.untold: list[str] = []  # lines for the terminal
        self.seconds = 0.0  # spent on verdicts and triage
        self._open: list[tuple[Inquiry, dict[str, float]]] = []  # each with the seconds that its modes took
        self._claimed: dict[str, str] = {}  # the state of each finding
        self._triage_left = (plan.options.files and plan.options.budget) or TRIAGE_SECONDS

    def judge(self, family: FileFamily[Any], subject: Subject, modes: Sequence[str], tries: int = 1) -> None:
        by_mode: dict[str, Judgement] = {}
        seconds: dict[str, float] = {}

        def settle(mode: str, judgement: Judgement, started: float) -> None:
            by_mode[mode], seconds[mode] = judgement, time.monotonic() - started
            self._settle(family, subject, mode, by_mode, seconds)

        begun = time.monotonic()
        try:
            subject = family.referenced(subject, self._plan, self._executor.trial)
            if subject.expected.open_ended:
                text = f"{subject.op}: eager does not give `expected`, so gradients and arguments were not compared."
                self._journal.note(Note(kind="notice", text=text))
            for mode in modes:
                started, runs = (
                    time.monotonic(),
                    (family.examine(subject, mode, self._executor.trial) for _ in range(tries)),
                )
                settle(mode, _first_fault(runs), started)
        except NoReference as failed:
            settle(failed.mode, failed.judgement, begun)
        finally:
            self.seconds += time.monotonic() - begun
        reported = {mode: as_reported(subject.expected, mode, each) for mode, each in by_mode.items()}
        if unsupported := {mode: each.message for mode, each in reported.items() if each.verdict == "unsupported"}:
            names, cause = ", ".join(unsupported), next(iter(unsupported.values()))
            raise TaskError(
                f"{subject.source.path} was not checked in {names} ({cause}); choose other --modes or a --device"
            )

    def _settle(
        self,
        family: FileFamily[Any],
        subject: Subject,
        mode: str,
        by_mode: dict[str, Judgement],
        seconds: dict[str, float],
    ) -> None:
        """A finding is published with its verdict, so that a run which is cut short still has it."""
        judgement, finding = by_mode[mode], None
        own = [each for each, _ in self._open if each.by_mode is by_mode]
        failure = Failure(subject, mode, judgement)
        decision = self._decide(failure)
        if decision.state == "unknown":
            judgement = undecided(judgement, decision.control)
        elif entry := decision.entry:
            self._journal.publish(self._dossiers.known(entry, failure, "known", decision.control))
            finding = entry.id
        elif judgement.is_fault:
            alike = (each for each in own if each.failure.judgement.resembles(judgement))
            inquiry = next(alike, None) or Inquiry(self._plan, family, self._dossiers, failure, by_mode)
            if inquiry not in own or decision.state == "new":
                inquiry.decision = decision
            if inquiry not in own and self._claimed.get(inquiry.id, decision.state) != decision.state:
                inquiry.id += f"-{decision.state}"
            finding = inquiry.id
            if finding not in self._claimed:
                self._claimed[finding] = decision.state
                self._open.append((inquiry, seconds))
                own.append(inquiry)
        for inquiry in own:
            self._journal.publish(inquiry.finding())
        self._journal.record(subject, mode, judgement, seconds[mode], finding, masked=decision.masked)
        self.untold += _verdict_lines(family, subject, mode, as_reported(subject.expected, mode, judgement))

    def _decide(self, failure: Failure) -> Decision:
        """Only in a search, and for the shipped files. A user's own file is never excused."""
        shipped = not self._plan.options.files and Path(failure.subject.source.path).parent == shipped_plans()
        return self._decider.decide(failure) if shipped and failure.judgement.is_fault else Decision("new")

    def triage(self, say: Callable[[str], None]) -> None:
        """Every failure is located before any cure is tried."""
        inquiries, self._open = self._open, []
        if not inquiries:
            return
        say(f"Looking for the causes, for at most {max(self._triage_left, 0):.0f} s.")
        started = time.monotonic()
        deadline = started + self._triage_left
        for stage in (Inquiry.locate, partial(Inquiry.explain, entries=self._known.in_force)):
            for inquiry, seconds in sorted(inquiries, key=lambda each: each[1][each[0].failure.mode]):
                try:
                    stage(inquiry, self._trial_until(deadline, seconds))
                except _OutOfTime:
                    text = f"{inquiry.failure.subject.op}: no time was left to look further; give --budget more."
                    self._journal.note(Note(kind="notice", text=text))
                except TaskError as error:
                    self._journal.note(Note(kind="notice", text=f"While looking for the cause: {error}"))
                self._publish(inquiry)
        self._triage_left -= time.monotonic() - started
        self.seconds += time.monotonic() - started

    def _trial_until(self, deadline: float, seconds: dict[str, float]) -> Trial:
        def trial(subject: Subject, mode: str) -> Judgement:
            # Most of a compiled mode's time goes to the compiler, which cannot be cut short.
            if time.monotonic() + (seconds.get(mode, 0) if mode != EAGER else 0) > deadline:
                raise _OutOfTime
            return self._executor.trial(subject, mode, rigour="once")

        return trial

    def _publish(self, inquiry: Inquiry) -> None:
        self._journal.publish(inquiry.finding())
        for mode, now in inquiry.verdicts.items():
            if now.verdict != inquiry.by_mode[mode].verdict:
                revised = {
                    "verdict": now.verdict,
                    "message": now.message,
                    "finding": inquiry.id if now.is_fault else None,
                }
                self._journal.note(
                    Note(kind="revised", data={"case": inquiry.failure.subject.id, "mode": mode, **revised})
                )


def _first_fault(runs: Iterable[Judgement]) -> Judgement:
    """Or else the last judgement."""
    for judgement in runs:
        if judgement.is_fault:
            break
    return judgement


def _verdict_lines(family: FileFamily[Any], subject: Subject, mode: str, judgement: Judgement) -> list[str]:
    verdict: str = judgement.verdict
    if not family.is_refereed(subject, judgement):
        verdict = "disagrees" if judgement.is_fault else "reference" if mode == EAGER else "agrees"
    ranks, breaks = f"{subject.world_size} rank{'s' * (subject.world_size > 1)}", judgement.outcome.breaks
    more = [f"{len(breaks) - _SHOWN_BREAKS} more are in the report"] * (len(breaks) > _SHOWN_BREAKS)
    return [
        f"{verdict:<11} {subject.op}, {mode}, {ranks}" + f": {judgement.message}" * bool(judgement.message),
        *(f"{'':<11} graph break: {each}" for each in (*breaks[:_SHOWN_BREAKS], *more)),
    ]
