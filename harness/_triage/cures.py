"""Runs a failing case again with a known fault's cure, and all else as it was."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from harness._case import Case
from harness._catalog import Collective
from harness._judge.executor import Executor
from harness._judge.verdict import Judgement
from harness._render.builder import render_if_applicable
from harness._render.program import Patch, Program
from harness._triage import shrink
from harness._triage.failure import Failure
from harness._triage.known import Entry


class Cures:
    def __init__(self, executor: Executor, catalog: Mapping[str, Collective]) -> None:
        self._executor, self._catalog = executor, catalog
        self._tried: dict[tuple[str, str, Patch], Judgement] = {}

    def forget(self) -> None:
        self._tried.clear()

    def apply(self, entry: Entry, failure: Failure, *, patch_only: bool = False) -> Failure | None:
        """The case under the best cure that gives an answer. A refusal or an `unknown` is no answer."""
        for program in self._cured_programs(entry, failure.program, patch_only):
            key = program.id, failure.mode, program.patch  # entries often share a fix
            judgement = self._tried[key] = self._tried.get(key) or self._executor.trial(program, failure.mode)
            if judgement.verdict != "unsupported":
                return Failure(program, failure.mode, judgement) if judgement.verdict != "unknown" else None
        return None

    def variant(self, program: Program, case: Case) -> Program | None:
        """Another case under the same patch."""
        other = render_if_applicable(case, self._catalog)
        return replace(other, patch=program.patch) if other and other.id != program.id else None

    def _cured_programs(self, entry: Entry, program: Program, patch_only: bool) -> Iterator[Program]:
        assert program.case is not None
        if entry.patch:
            yield replace(program, patch=program.patch | entry.patch)
        if patch_only:
            return
        covered = entry.covered_calls(program.traits)
        # A call's input may get its layout from an earlier call.
        involved = {at for call in covered for at in program.feeders[call]}
        involved = set(range(len(program.traits))) if len(entry.witness.calls) > 1 else involved
        for case in (
            shrink.with_options(program.case, entry.change, covered),
            shrink.without_trigger(program.case, entry.trigger, involved),
        ):
            if case != program.case and (changed := self.variant(program, case)):
                yield changed
