"""Decides whether a failure is new, known or old. docs/known-faults.md has the table."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Literal

from packaging.version import Version

from harness._families.registry import Families
from harness._families.subject import Patch
from harness._known.control import Answer, Control, run_on
from harness._known.entries import Entry
from harness._known.faults import KnownFaults
from harness._known.matcher import Matcher
from harness._known.naming import GlooOnCpu, Namer
from harness._run.environments import RELEASES
from harness._settings import NO_BASELINE, Plan
from harness._trials.executor import Executor
from harness._trials.failure import Failure, hit_rate
from harness._trials.spare import SpareWorkers

_WORSE_THAN_A_REFUSAL = ("wrong", "accepted", "hang", "crash")


@dataclass(frozen=True)
class Decision:
    state: Literal["new", "known", "old", "unknown"]
    entry: Entry | None = None  # that names it, if it is known
    masked: bool = False  # it cannot be told from the older fault, so the case tested nothing
    control: str = ""  # what the control build said
    theirs: Failure | None = None  # the case there, if it fared otherwise
    asked: Control | None = None
    beneath: Failure | None = None  # what is new, if that shows only once a known fault's fix is applied


class Decider:
    def __init__(
        self,
        plan: Plan,
        executor: Executor,
        families: Families,
        known: KnownFaults,
        spare: SpareWorkers,
        on_cpu: GlooOnCpu,
    ) -> None:
        self._plan, self._families, self._known, self._on_cpu = plan, families, known, on_cpu
        self._control = cache(lambda build: Control(build, plan, families, spare, on_cpu.alike))
        self._executor, self._run = executor, partial(run_on, executor, families)
        self._torch, self._offline = plan.environment["torch"], plan.baseline == NO_BASELINE
        self._baseline = None if self._offline else plan.baseline
        self._namer = Namer(plan, executor, families, known)
        self.matcher = self._namer.matcher
        self._refusals: Counter[tuple[str, str, str]] = Counter()
        self._doubted: set[tuple[str, str, str]] = set()

    def decide(self, failure: Failure) -> Decision:
        described = self._namer.name(failure, self._known.in_force)
        entry = described or self._on_cpu.name(failure, self._known.in_force, self.matcher)
        if not entry and self.matcher.described(failure, self._known.claimed):
            return Decision("new", control="A fix that was applied claims to remove this fault.")
        release = entry.control_for(self._torch) if entry else None
        if entry and self._offline:
            return Decision("known", entry, masked=failure.judgement.verdict == "wrong" or not (release and described))
        unchecked = Decision("known", entry, masked=True) if entry and not release else None
        if not (build := self._baseline or release):
            return unchecked or Decision("new")
        answer = self._ask(control := self._control(build), failure, named=bool(entry))
        if answer.kind in ("same", "unsteady"):
            beneath = self._beneath(entry, control, failure) if entry and not control.is_under_test else None
            return beneath or Decision("known" if entry else "old", entry, answer.kind == "unsteady", answer.text)
        theirs = replace(failure, judgement=answer.judgement) if answer.judgement else None
        state: Literal["unknown", "new"] = "unknown" if answer.kind == "unknown" else "new"
        return unchecked or Decision(state, control=answer.text, theirs=theirs, asked=control)

    def decide_refusal(self, refusal: Failure) -> Decision | None:
        """None if the control refuses too, or is not asked. Those of one operation and reason are sampled."""
        build = self._baseline or max(
            (r for r in RELEASES if Version(r) <= Version(self._torch)), key=Version, default=""
        )
        if self._offline or not build or (self._control(build).is_under_test and not self._plan.options.fix):
            return None
        self._refusals[key := (refusal.subject.op, refusal.mode, refusal.judgement.reason)] += 1
        if self._refusals[key].bit_count() > 1 and key not in self._doubted:
            return None
        answer = (control := self._control(build)).ask(refusal, lambda: 1.0)
        if answer.kind == "unknown":
            return Decision("unknown", control=answer.text)
        if not answer.judgement or not (answer.judgement.is_right or answer.judgement.verdict in _WORSE_THAN_A_REFUSAL):
            return None
        self._doubted.add(key)
        theirs = replace(refusal, judgement=answer.judgement)
        if answer.judgement.is_right:
            entry = self.matcher.described(refusal, [each for each in self._known.in_force if not each.is_confirmed])
            return Decision("known" if entry else "new", entry, bool(entry), answer.text, theirs)
        entry = self._named_on(control, theirs)
        return Decision("known" if entry else "old" if self._baseline else "new", entry, True, answer.text, theirs)

    def uncovers(self, decision: Decision, shrunk: Callable[[Executor, Failure], Failure]) -> bool:
        """Whether the control stops at a fault that this build no longer has, which may have hidden an older one.

        The fault's example tells, or else the control's failure once it is `shrunk` there.
        """
        control, theirs = decision.asked, decision.theirs
        if not (control and theirs and theirs.judgement.is_fault):
            return False
        if entry := self._named_on(control, theirs):
            return entry.is_expected_on(control.torch) and not self._known.stands(entry)
        if not self._baseline:
            return False
        smallest = shrunk(control.executor, theirs)
        return self._run(smallest.subject, smallest.mode).is_right

    def _named_on(self, control: Control, theirs: Failure) -> Entry | None:
        return Matcher(control.executor, self._families).name(theirs, self._known.on(control.torch))

    def _beneath(self, entry: Entry, control: Control, failure: Failure) -> Decision | None:
        """A known fault hides what else the case would show. Under its fix, the two builds may yet differ."""
        if not entry.fix:
            return None
        subject = replace(failure.subject, patch=failure.subject.patch | Patch((entry.fix,)))
        fixed = Failure(subject, failure.mode, self._run(subject, failure.mode))
        answer = self._ask(control, fixed, named=False) if fixed.judgement.is_fault else None
        if answer and answer.kind == "unknown":
            return Decision("unknown", control=answer.text)
        if not (answer and answer.judgement) or answer.judgement.verdict == "unsupported":
            return None
        return Decision("new", control=answer.text, beneath=fixed)

    def _ask(self, control: Control, failure: Failure, *, named: bool) -> Answer:
        """The fixes may uncover a known fault, so the control is also asked with them."""
        fixes = tuple(self._executor.pool.applied_fixes())
        if control.is_under_test and (named or not fixes):
            return Answer("same", f"It is a fault of {control.label} itself." * (not named))
        rate = cache(lambda: hit_rate(failure, self._run))
        answer = control.ask(failure, rate)
        if answer.kind == "other" and fixes and named:
            fixed = replace(failure, subject=replace(failure.subject, patch=failure.subject.patch | Patch(fixes)))
            return again if (again := control.ask(fixed, rate)).kind in ("same", "unsteady") else answer
        return answer
