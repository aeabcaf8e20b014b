"""The engine: each case is run and judged, its failure triaged, and both stored. Start reading here."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from harness._backends import make_backend
from harness._families.registry import Families
from harness._families.subject import Patch, Subject
from harness._judge.verdict import Judgement, as_reported, undecided
from harness._known.decision import Decider
from harness._known.entries import Entry
from harness._known.faults import KnownFaults
from harness._known.naming import GlooOnCpu
from harness._run.pool import Pool
from harness._search.foresight import Foresight
from harness._search.turn import Turn
from harness._session.checks import Checks
from harness._session.journal import Journal
from harness._session.memory import Memory
from harness._settings import Plan
from harness._store.records import Finding, Note
from harness._triage.clock import Clock
from harness._triage.triager import Attribution, Triager
from harness._trials.executor import Executor
from harness._trials.failure import Failure
from harness._trials.spare import SpareWorkers


class Engine:
    """It puts the parts together, and none of them calls back into it."""

    def __init__(
        self,
        plan: Plan,
        families: Families,
        entries: Sequence[Entry],
        slot: int,
        say: Callable[[str], None],
        pool: Pool | None = None,
    ) -> None:
        backend = make_backend(plan.device, plan.backend)
        self.plan, self.families, self.clock = plan, families, Clock(plan)
        self._spare = SpareWorkers(slot, say)
        on_cpu = GlooOnCpu(plan, families, entries, self._spare)
        self.executor = Executor(pool or Pool(plan, backend, slot, say), backend, plan, on_cpu.alike)
        self.journal = Journal(Path(plan.folder), families, self.executor.options.passes_on)
        self.known = KnownFaults(plan, self.executor, families, entries)
        self.foresight = Foresight(plan, self.executor, families, self.known)
        decider = Decider(plan, self.executor, families, self.known, self._spare, on_cpu)
        self.triager = Triager(plan, self.executor, families, self.known, decider, self.clock, say)
        self.checks = Checks(plan, self.executor, self.journal, self.known, decider, self.triager.dossiers)
        self._memory = Memory()
        self._leads: list[Failure] = []
        self._noted_sizes: set[int] = set()

    def close(self) -> None:
        self._spare.close()
        self.executor.pool.close()

    def run(self, search: Iterable[Turn]) -> None:
        for turn in search:
            self._memory.tidy()
            started = self.clock.searching()
            turn.judgement = self.check(turn.subject, turn.mode, after=turn.after)
            turn.seconds = self.clock.searching() - started
            while self._leads:
                lead = self._leads.pop()
                self.check(lead.subject, lead.mode)

    def check(
        self,
        subject: Subject,
        mode: str,
        *,
        tries: int = 1,
        always: bool = False,
        after: Subject | None = None,
        carried: Finding | None = None,
    ) -> Judgement | None:
        """A case that would meet a known hang or crash runs only under that fault's fix, or also as it is if `always`.

        `after` is the subject that has just run, whose compiled function this one shares.
        """
        if entry := self.foresight.left_to_witness(subject, mode):
            ran = self._check_under_fix(subject, mode, entry, carried)
            if not (ran or always):
                self.journal.record(subject, mode, Judgement(entry.bare_verdicts[0]), finding=entry.id, skipped=True)
            if not always:
                return None
        started, reused, family = time.monotonic(), "", self.families[subject.family]
        if after is None:
            judgement = self.executor.repeat(subject, mode, tries)
        elif (judgement := self.executor.trial(subject, mode, reuse=True)).is_fault:
            # Its repro must fail without help: by itself, or after a round of the sizes that were compiled for.
            alone = [subject, *family.others(subject, family.following(subject.case, after.case))]
            again = ((each, self.executor.trial(each, mode)) for each in alone)
            subject, judgement = next((each for each in again if each[1].is_fault), (subject, judgement))
        elif not judgement.outcome.compiled_anew:
            reused = "data" if family.sizes(subject.case) == family.sizes(after.case) else "shapes"
        self.settle(subject, mode, judgement, time.monotonic() - started, reused, carried)
        return as_reported(subject.expected, mode, judgement)

    def _check_under_fix(self, subject: Subject, mode: str, entry: Entry, carried: Finding | None) -> bool:
        """False if there is no fix, or this torch does not take it."""
        if not entry.fix or {"hang", "crash"}.isdisjoint(entry.verdicts):
            return False
        fixed, started = replace(subject, patch=Patch((entry.fix,))), time.monotonic()
        judgement = self.executor.trial(fixed, mode)
        if judgement.verdict == "unsupported" and not judgement.detail:
            return False
        self.settle(fixed, mode, judgement, time.monotonic() - started, carried=carried)
        return True

    def settle(
        self,
        subject: Subject,
        mode: str,
        judgement: Judgement,
        seconds: float,
        reused: str = "",
        carried: Finding | None = None,
    ) -> None:
        failure, found = Failure(subject, mode, judgement), Attribution(None)
        try:
            if judgement.is_fault:
                found = self.triager.attribute(failure, carried)
            elif judgement.verdict == "unsupported" and judgement.tried:
                found = self.triager.attribute_refusal(failure)
            if found.finding:
                self.journal.publish(found.finding)
            for minimal in found.minimal:  # so that --cases-from and diff have it too
                self.journal.record(
                    minimal.subject, minimal.mode, minimal.judgement, finding=found.id, masked=found.masked
                )
            self._leads += found.leads
            self.foresight.learn(subject, judgement, found.id if judgement.is_fault else None)
        finally:  # an interrupt while shrinking must not lose the verdict
            self.store_incidents()
            failed_op = self.known.failed_op(found.id, failure) if found.id else ""
            judgement = undecided(judgement, found.unknown) if found.unknown else judgement
            self.journal.record(
                subject, mode, judgement, seconds, found.id, reused=reused, failed_op=failed_op, masked=found.masked
            )
            if found.unknown:
                self.journal.problem(found.unknown)

    def store_incidents(self) -> None:
        """What the trials have met with on the way: new workers, lost ones, and faults that did not come back."""
        executor, journal = self.executor, self.journal
        for size in executor.pool.joined.keys() - self._noted_sizes:
            self._noted_sizes.add(size)
            journal.note(Note(kind="workers", data=executor.pool.joined[size]))
        while executor.notices:
            journal.note(Note(kind="notice", text=executor.notices.pop(0)))
        while executor.lapses.unreported:
            lapse = executor.lapses.unreported.pop(0)
            subject, judgement = lapse.subject, lapse.judgement
            text = f"{judgement.verdict} in {subject.id} ({lapse.mode}), but not on fresh workers: {judgement.message}"
            journal.note(Note(kind="notice", text=text, data={"case": subject.id, "verdict": judgement.verdict}))
            if lapse.op:
                journal.publish(finding := self.triager.dossiers.recurring(lapse))
                journal.record(subject, lapse.mode, judgement, judgement.outcome.waited, finding.id)
