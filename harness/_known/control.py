"""Control builds: other builds of torch on which a failing case is replayed. Each starts when it is first needed."""

import contextlib
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal

from harness._cache import cache_root
from harness._errors import ConformError
from harness._families.files import FileFamily
from harness._families.registry import Families
from harness._families.subject import Subject
from harness._judge.same import digest, does_not_repeat, same_way
from harness._judge.verdict import Judgement
from harness._known.entries import Entry
from harness._run.baseline import control_plan, is_release
from harness._run.environments import why_unfetchable
from harness._settings import Plan
from harness._trials.executor import Executor, OnCpu, Rigour
from harness._trials.failure import Failure, tries_for
from harness._trials.spare import SpareWorkers

_WITHOUT = "with --baseline none, known.toml alone decides"
_FILLS = (0, 0x3C, 0xC1)  # for new memory in successive replays, so that a value which was never written varies


@dataclass(frozen=True)
class Answer:
    """`unsteady` is wrong in the same tensors, with values that do not repeat. `judgement` is of the last replay."""

    kind: Literal["same", "unsteady", "other", "unknown"]
    text: str  # for people
    judgement: Judgement | None = None


def run_on(executor: Executor, families: Families, subject: Subject, mode: str, rigour: Rigour = "sure") -> Judgement:
    trial, family = partial(executor.trial, rigour=rigour), families[subject.family]
    return family.examine(subject, mode, trial) if isinstance(family, FileFamily) else trial(subject, mode)


def control_notices(plan: Plan, entries: Sequence[Entry]) -> list[str]:
    """For the start of a run, so that a machine with no network does not learn it at the end."""
    torch = plan.environment["torch"]
    expected = (entry for entry in entries if entry.covers_place(plan) and entry.is_expected_on(torch))
    builds = {plan.baseline} if plan.baseline else {entry.control_for(torch) for entry in expected}
    releases = [build for build in builds if is_release(build) and build != plan.stock_release]
    if plan.options.files or not (cause := why_unfetchable(releases, plan.device)):
        return []
    return [
        f"No control build can be fetched ({cause}), so known faults will be `unknown` and the run will exit 2. "
        "With BASELINE=none, or --baseline none, known.toml alone decides."
    ]


class Control:
    """`build` is a release, for a stock one, or the path of an interpreter."""

    def __init__(self, build: str, plan: Plan, families: Families, spare: SpareWorkers, on_cpu: OnCpu | None) -> None:
        self._build, self._tested, self._families, self._spare, self._on_cpu = build, plan, families, spare, on_cpu
        self._problem = ""  # why it cannot be had
        self.label = f"stock torch {build}" if is_release(build) else f"the baseline {build}"

    @cached_property
    def is_under_test(self) -> bool:
        """Whether it is the very build under test, the reference fixes aside."""
        return self._tested.stock_release == self._build

    @cached_property
    def _plan(self) -> Plan:
        return control_plan(self._tested, self._build)

    @property
    def torch(self) -> str:
        return str(self._plan.environment["torch"])

    @cached_property
    def executor(self) -> Executor:
        return self._spare.start(self._plan, f"{self.label}, to see whether it fails in the same way", self._on_cpu)

    def ask(self, failure: Failure, hit_rate: Callable[[], float]) -> Answer:
        """`hit_rate` measures how often the build under test fails, and is called only if the first replays differ."""
        if not self._problem:
            try:
                return self._answer(failure, hit_rate)
            except ConformError as error:
                self._problem = f"{self.label} is needed as a control, and cannot be had ({error}); {_WITHOUT}"
        return Answer("unknown", self._problem)

    def _answer(self, failure: Failure, hit_rate: Callable[[], float]) -> Answer:
        ours, expected, key = failure.judgement, failure.subject.expected, self._key(failure)
        same = Answer("same", f"It fails in the same way on {self.label}.")
        if key in self._kept:
            return same
        replays: list[Judgement] = []
        tries = first = len(_FILLS) if ours.verdict == "wrong" else 2
        while len(replays) < tries:
            replays.append(theirs := self._replay(failure, replays))
            if same_way(ours, theirs, expected) or ours.verdict == theirs.verdict == "unsupported":
                self._keep(key)
                return same
            if len(replays) == first and ours.verdict in ("wrong", "crash") and theirs.verdict in ("pass", "wrong"):
                if does_not_repeat(ours, replays, expected) and all(each.verdict == "wrong" for each in replays):
                    break
                tries = max(tries, tries_for(hit_rate()))
        if does_not_repeat(ours, replays, expected):
            return Answer("unsteady", f"On {self.label} the same tensors are wrong, with values that do not repeat.")
        theirs = next((each for each in reversed(replays) if each.verdict != "unknown"), theirs)
        if theirs.verdict == "unknown":
            return Answer("unknown", f"{self.label} is needed as a control, and could not tell ({theirs.message})")
        fate = "is right" if theirs.is_right else f"is `{theirs.verdict}`: {theirs.message}"
        return Answer("other", f"On {self.label} this case {fate.rstrip('.')}.", theirs)

    def _replay(self, failure: Failure, earlier: list[Judgement]) -> Judgement:
        subject, last = failure.subject, earlier[-1].verdict if earlier else ""
        if last == "wrong" and len(earlier) == len(_FILLS) - 1:
            self.executor.pool.refresh()  # what lies beside a tensor depends on all that the process has done
        filled = replace(subject, source=replace(subject.source, fill=_FILLS[len(earlier) % len(_FILLS)]))
        rigour: Rigour = "sure" if last == "unknown" or failure.judgement.verdict in ("hang", "crash") else "once"
        return run_on(self.executor, self._families, filled, failure.mode, rigour)

    # A failure that this build has repeated once needs no replay in later runs.

    def _key(self, failure: Failure) -> str:
        subject, plan = failure.subject, self._tested
        place = plan.environment["label"], plan.environment["variables"], plan.config
        question = subject.source, subject.patch, failure.mode, digest(failure.judgement)
        return hashlib.sha256(repr((place, question)).encode()).hexdigest()[:24]

    @cached_property
    def _kept(self) -> set[str]:
        with contextlib.suppress(OSError):
            if not self._plan.preload:  # it may act on anything
                return set((cache_root() / "answers" / self._plan.environment["torch_fingerprint"]).read_text().split())
        return set()

    def _keep(self, key: str) -> None:
        self._kept.add(key)
        path = cache_root() / "answers" / self._plan.environment["torch_fingerprint"]
        with contextlib.suppress(OSError):
            if not self._plan.preload:
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("a") as file:
                    file.write(f"{key}\n")
