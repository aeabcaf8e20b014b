"""Whether a known fault is there in this run. Its witness decides, once, when that is first asked."""

import time
from collections.abc import Mapping
from dataclasses import replace

from harness._backends.base import Backend
from harness._catalog import Collective
from harness._judge.executor import Executor
from harness._modes import MODES, uses_inductor
from harness._render.builder import render
from harness._render.program import Program
from harness._settings import Plan
from harness._triage.failure import Failure, tries_for
from harness._triage.known import Entry
from harness._triage.matching import describes


class Witnesses:
    def __init__(self, plan: Plan, backend: Backend, executor: Executor, catalog: Mapping[str, Collective]) -> None:
        self._plan, self._backend, self._executor, self._catalog = plan, backend, executor, catalog
        self._trials: dict[tuple[str, str], tuple[Failure, float]] = {}
        self._standing: dict[str, bool] = {}

    def program(self, entry: Entry) -> Program:
        case, sizes = entry.witness, self._plan.world_sizes
        whole_world = self._plan.device == "tpu" and case.world_size not in sizes
        return render(replace(case, world_size=sizes[0]) if whole_world else case, self._catalog)

    def trial(self, entry: Entry, mode: str) -> tuple[Failure, float]:
        """How the witness fares in a mode, and the seconds that it took."""
        if (entry.id, mode) not in self._trials:
            program, started, tries = self.program(entry), time.monotonic(), tries_for(entry.hit_rate)
            # A hang or a crash that is expected needs no confirming.
            expected = entry.is_expected_on(self._plan.environment["torch"]) and entry.verdicts[0] in ("hang", "crash")
            judgement = self._executor.repeat(program, mode, tries, rigour="once" if expected else "sure")
            doubtful = expected and judgement.verdict in ("hang", "crash", "unknown")
            if doubtful and not describes(entry, Failure(program, mode, judgement)):
                judgement = self._executor.repeat(program, mode, tries)
            self._trials[entry.id, mode] = Failure(program, mode, judgement), time.monotonic() - started
        return self._trials[entry.id, mode]

    def stands(self, entry: Entry) -> bool:
        if entry.id not in self._standing:
            self._standing[entry.id] = self._shows(entry)
        return self._standing[entry.id]

    def _shows(self, entry: Entry) -> bool:
        torch = self._plan.environment["torch"]
        if self._executor.cannot_run(self.program(entry)):
            return entry.was_seen_on(torch) or not (entry.seen_on or entry.absent_on)
        # Inductor only if the run uses it: there may be no C++ compiler here.
        others = [mode for mode in self._backend.modes if not uses_inductor(mode)]
        modes = sorted({*self._plan.modes, *others}, key=lambda m: (m not in self._plan.modes, MODES.index(m)))
        for mode in filter(entry.covers_mode, modes):
            failure, _ = self.trial(entry, mode)
            # Where the fault is known to be, a second one in its witness does not make it go away.
            if describes(entry, failure) or (failure.judgement.is_fault and entry.was_seen_on(torch)):
                return True
        return False
