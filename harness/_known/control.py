"""Control builds: other builds of torch on which a failing case is replayed. Each starts when it is first needed."""

import contextlib
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal

from harness._backends import make_backend
from harness._cache import cache_root
from harness._errors import ConformError
from harness._families.files import FileFamily
from harness._families.registry import Families
from harness._families.subject import Subject
from harness._judge.same import digest, does_not_repeat, same_way
from harness._judge.verdict import Judgement
from harness._run.baseline import control_plan
from harness._run.pool import Pool
from harness._settings import Plan
from harness._trials.executor import Executor, Rigour
from harness._trials.failure import Failure, tries_for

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


class Control:
    """`build` is a release, for a stock one, or the path of an interpreter."""

    def __init__(self, build: str, plan: Plan, families: Families, slot: int, say: Callable[[str], None]) -> None:
        self._build, self._tested, self._families, self._slot, self._say = build, plan, families, slot, say
        self._problem = ""  # why it cannot be had
        self._pool: Pool | None = None
        self.label = f"stock torch {build}" if build[0].isdigit() else f"the baseline {build}"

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
        self._say(f"Starting {self.label}, to see whether it fails in the same way.")
        backend = make_backend(self._plan.device, self._plan.backend)
        self._pool = Pool(self._plan, backend, self._slot, self._say)
        return Executor(self._pool, backend, self._plan)

    def close(self) -> None:
        if self._pool:
            self._pool.close()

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


class Controls:
    """One for each build that is asked for."""

    def __init__(self, plan: Plan, families: Families, slot: int, say: Callable[[str], None]) -> None:
        self._make = partial(Control, plan=plan, families=families, slot=slot, say=say)
        self._made: dict[str, Control] = {}

    def get(self, build: str) -> Control:
        return self._made.get(build) or self._made.setdefault(build, self._make(build))

    def close(self) -> None:
        for control in self._made.values():
            control.close()
