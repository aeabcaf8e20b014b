"""The entries that apply in this run, and how their example cases fare."""

import time
from collections.abc import Sequence
from functools import cached_property

from harness._families.registry import Families
from harness._families.subject import Subject
from harness._known.entries import Entry
from harness._known.matcher import looks_like
from harness._modes import EAGER, MODES, uses_inductor
from harness._settings import Plan
from harness._trials.executor import Executor
from harness._trials.failure import Failure, hit_rate, tries_for

_RACE = 0.5  # the least rate at which an example must fail, so that it is not taken for fixed


class KnownFaults:
    def __init__(self, plan: Plan, executor: Executor, families: Families, entries: Sequence[Entry]) -> None:
        self._plan, self._executor, self._families, self.entries = plan, executor, families, entries
        self._torch = plan.environment["torch"]
        self.drafts: dict[str, list[Entry]] = {"new": [], "old": []}  # for this run's findings, so each is shrunk once
        self.hit_rates: dict[str, float] = {}  # by entry, of the examples that have been measured
        self._trials: dict[tuple[str, str], tuple[Failure, float]] = {}
        self._standing: dict[str, bool] = {}

    @cached_property
    def in_force(self) -> list[Entry]:
        """A fault that an applied fix claims is no longer excused."""
        applied = self._executor.pool.applied_fixes()
        return [entry for entry in self.on(self._torch) if entry.fix not in applied]

    def on(self, torch: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.covers_place(self._plan) and entry.applies_to(torch)]

    @cached_property
    def claimed(self) -> list[Entry]:
        fixes = self._executor.pool.applied_fixes()
        return [entry for entry in self.on(self._torch) if entry.fix in fixes and entry.is_expected_on(self._torch)]

    def failed_op(self, finding: str, failure: Failure) -> str:
        """Of a program of several collectives, the call that is blamed: the one that the finding is about, or else
        the one that made the first wrong value. A pass that raises or hangs may have none."""
        subject, ops = failure.subject, failure.subject.expected.ops
        if subject.operations == [subject.op] or subject.expected.sharded:
            return ""
        makers = [at for each in failure.judgement.mismatches[:1] for at in each.makers]
        for entry in (e for e in (*self.in_force, *self.drafts["new"], *self.drafts["old"]) if e.id == finding):
            covered = entry.covered_calls(subject.traits)
            if covered and (entry.ops != [subject.family] or any(each.startswith("op=") for each in entry.traits)):
                return ops[next((at for at in makers if at in covered), max(covered))]
        return ops[makers[0]] if makers else ops[0] if len(subject.operations) == 1 else ""

    def witness(self, entry: Entry) -> Subject:
        """On the run's fewest ranks, if it cannot run on its own number and is still an example then."""
        case, family, sizes = entry.witness, self._families[entry.family], self._plan.world_sizes
        whole_world = self._executor.backend.whole_world and case.world_size not in sizes
        too_large = case.world_size > max(sizes) and not entry.is_confirmed  # only its example can speak for it
        if whole_world or too_large or not self.is_on_its_backend(entry, case.world_size):
            resized = family.applicable(family.resized(case, sizes[0]))
            return next((each for each in resized if entry.covers_calls(each.traits)), family.subject(case))
        return family.subject(case)

    def is_on_its_backend(self, entry: Entry, world_size: int) -> bool:
        return entry.covers_backend(self._executor.backend.at(world_size).name, self._plan.device)

    def can_try(self, entry: Entry) -> bool:
        """A pass that does not run on this torch fails in its own way, and the entry may be about just that."""
        witness, existing = self.witness(entry), self._executor.options.existing
        lacks_pass = any(name not in existing for name, _ in witness.source.passes)
        runs = self.is_on_its_backend(entry, witness.world_size) and not self._executor.cannot_run(witness)
        return runs and (entry.was_seen_on(self._torch) or not lacks_pass)

    def trial(self, entry: Entry, mode: str) -> tuple[Failure, float]:
        """How the example fares in a mode, and the seconds that it took."""
        if (entry.id, mode) not in self._trials:
            subject, started, verdicts = self.witness(entry), time.monotonic(), entry.bare_verdicts
            may_race = "wrong" in verdicts and entry.applies_to(self._torch)
            # A hang or a crash that is expected needs no confirming.
            expected = entry.is_expected_on(self._torch) and verdicts[0] in ("hang", "crash")
            tries = tries_for(_RACE if may_race else 1)
            judgement = self._executor.repeat(subject, mode, tries, rigour="once" if expected else "sure")
            if expected and judgement.verdict in ("hang", "crash", "unknown") and not looks_like(entry, judgement):
                judgement = self._executor.repeat(subject, mode, tries)
            failure = Failure(subject, mode, judgement)
            if judgement.verdict == "wrong" and mode != EAGER:
                self.hit_rates[entry.id] = hit_rate(failure, self._executor.trial)
            self._trials[entry.id, mode] = failure, time.monotonic() - started
        return self._trials[entry.id, mode]

    def stands(self, entry: Entry) -> bool:
        """Whether the build under test has the fault. Its example decides that, once, when it is first asked."""
        if entry.id not in self._standing:
            self._standing[entry.id] = self._shows(entry)
        return self._standing[entry.id]

    def _shows(self, entry: Entry) -> bool:
        if not entry.witness or not self.can_try(entry):
            return entry.was_seen_on(self._torch) or not (entry.seen_on or entry.witness)
        # Inductor only if the run uses it: there may be no C++ compiler here.
        others = [mode for mode in self._executor.backend.modes if not uses_inductor(mode)]
        modes = sorted({*self._plan.modes, *others}, key=lambda m: (m not in self._plan.modes, MODES.index(m)))
        judgements = (self.trial(entry, mode)[0].judgement for mode in filter(entry.covers_mode, modes))
        # Where the fault is known to be, a second one in its example does not make it go away.
        return any(looks_like(entry, j) or (j.is_fault and entry.was_seen_on(self._torch)) for j in judgements)
