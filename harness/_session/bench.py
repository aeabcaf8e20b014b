"""Everything that one pytest process needs to check a program and record the result."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from harness._backends import make_backend
from harness._case import COMPILED_FOR, format_shapes
from harness._catalog import Collective
from harness._draw.selection import Features
from harness._draw.strategy import Space
from harness._judge.executor import Executor
from harness._judge.lapses import Lapse
from harness._judge.verdict import Judgement, as_reported
from harness._modes import EAGER
from harness._render.builder import render_if_applicable
from harness._render.program import Program
from harness._run.pool import Pool
from harness._session.refusals import Refusals, has_subgroup, is_lopsided
from harness._settings import Plan
from harness._store import writer
from harness._store.records import Finding, Note, Result
from harness._triage.clock import Clock
from harness._triage.dossier import Dossiers
from harness._triage.failure import Diagnosis, Failure
from harness._triage.known import Entry
from harness._triage.triager import Triager
from harness._triage.witnesses import Witnesses


class Bench:
    def __init__(
        self,
        plan: Plan,
        catalog: Mapping[str, Collective],
        entries: Sequence[Entry],
        slot: int,
        say: Callable[[str], None],
    ) -> None:
        self.plan, self.catalog = plan, catalog
        self.backend = make_backend(plan.device, plan.transport)
        self.pool = Pool(plan, self.backend, slot, say, self._workers_joined)
        self.executor = Executor(self.pool, self.backend, plan, self.notice, self._lapsed)
        self.witnesses = Witnesses(plan, self.backend, self.executor, catalog)
        self.dossiers = Dossiers(plan, self.backend, self.executor, catalog)
        self.refusals = Refusals(catalog, self.executor.tabled_refusals)
        self.spent: Counter[tuple[bool, str]] = Counter()  # ms of search, by whether Dynamo traces it and by mode
        self.tried: Counter[int] = Counter()  # cases that ran, by world size
        self.compiled: dict[tuple[str, str], Features] = defaultdict(dict)  # traits chosen, by operation and mode
        self.new_findings: dict[str, str] = {}  # titles by id
        self.hit: set[str] = set()  # the findings that the current item ran into
        self.applied_fixes: list[str] = []
        self.entries = entries
        self.clock = Clock(plan)
        self._described: set[str] = set()
        self._spoiling: set[str] = set()  # findings whose errors have cost the workers
        self._sizes_joined: set[int] = set()

    @cached_property
    def triager(self) -> Triager:
        """Made once workers are up: a fault that an applied fix claims is no longer excused."""
        if not self._sizes_joined:
            self.pool.prepare(self.plan.world_sizes[0])
        known = [e for e in self.entries if self.in_range(e) and e.fix not in self.applied_fixes]
        stands, ladder = self.witnesses.stands, self.backend.ladder
        return Triager(
            self.plan, self.executor, self.catalog, known, stands, ladder, self.clock, self._new, self._known
        )

    @cached_property
    def out_of_reach(self) -> set[str]:
        """The operations that this torch lacks or this backend cannot run."""
        return {
            op.name
            for op in self.catalog.values()
            if self.backend.cannot_run({f"op={op.name}"})
            or not self.executor.has_function(op.function, self.pool.world_size or self.plan.world_sizes[0])
        }

    def space(self, op: str, world_size: int, companions: Sequence[str] = ()) -> Space:
        backend, companions = self.backend, [name for name in companions if name not in self.out_of_reach]
        return Space(self.catalog, op, world_size, backend.dtypes, companions, lambda t: not backend.cannot_run({t}))

    def in_range(self, entry: Entry) -> bool:
        return entry.covers_place(self.plan) and entry.covers_release(self.plan.environment["torch"])

    def expected_fault(self, program: Program, mode: str, verdicts: Sequence[str]) -> Entry | None:
        """A known fault of these verdicts that the program's traits predict."""
        return next(self._predicted(program, mode, verdicts), None)

    def _predicted(self, program: Program, mode: str, verdicts: Sequence[str]) -> Iterator[Entry]:
        modes = {mode, EAGER} if program.partly_eager or program.breaks_graph or not program.traceable else {mode}
        # With a budget the cases differ from run to run anyway, so this run's own findings may steer too.
        for entry in (*self.triager.known, *(self.triager.learned if self.plan.budget else ())):
            if (
                not set(verdicts).isdisjoint(entry.verdicts)
                and any(map(entry.covers_mode, modes))
                and entry.covers_calls(program.traits)
                and self.triager.stands(entry)
            ):
                yield entry

    def check(
        self, program: Program, mode: str, *, tries: int = 1, always: bool = False, after: Program | None = None
    ) -> Judgement | None:
        """Run, judge, triage and record. A known fault that would cost the workers is left to its witness.

        `always` runs it anyway. `after` is the program that has just run, whose compiled function this one shares.
        """
        if not always and (entry := self._left_to_witness(program, mode)):
            self._record(writer.SKIPPED, program, mode, Judgement(entry.verdicts[0]), 0.0, entry.id)
            return None
        started = time.monotonic()
        if after is None:
            judgement = self.executor.repeat(program, mode, tries)
        elif (judgement := self.executor.trial(program, mode, reuse=True)).is_fault:
            program, judgement = self._standalone(program, mode, judgement, after)
        elif not judgement.outcome.compiled_anew:
            assert program.case and after.case
            reused = "data" if format_shapes(program.case) == format_shapes(after.case) else "shapes"
            self._record(writer.RESULTS, program, mode, judgement, time.monotonic() - started, None, reused)
            return judgement
        self.settle(program, mode, judgement, time.monotonic() - started)
        return judgement

    def _left_to_witness(self, program: Program, mode: str) -> Entry | None:
        if entry := self.expected_fault(program, mode, ("hang", "crash")):
            return entry
        if self.backend.costly_groups:
            # In a subgroup, an error may depend on which member a rank is.
            risky = is_lopsided(program) or has_subgroup(program)
            errors = self._predicted(program, mode, ("error",))
            return next((entry for entry in errors if risky or entry.id in self._spoiling), None)
        return None

    def _standalone(self, program: Program, mode: str, seen: Judgement, after: Program) -> tuple[Program, Judgement]:
        """A case that fails without help from the one before it: the same one, or that with its first call."""
        assert program.case and after.case
        options = {**program.case.options, COMPILED_FOR: format_shapes(after.case)}
        with_first_call = render_if_applicable(replace(program.case, options=options), self.catalog)
        for candidate in filter(None, [program, with_first_call]):
            if (judgement := self.executor.trial(candidate, mode)).is_fault:
                return candidate, judgement
        return program, seen

    def settle(self, program: Program, mode: str, judgement: Judgement, seconds: float) -> None:
        finding, started = None, time.monotonic()
        try:
            if judgement.is_fault:
                finding = self.triager.attribute(Failure(program, mode, judgement))
                self.hit.add(finding)
                self._spoiling |= {finding} if judgement.outcome.spoiled else set()
            elif self.backend.costly_groups:
                self.refusals.learn(program, judgement)
        finally:  # an interrupt while shrinking must not lose the verdict
            self.clock.triage_seconds += time.monotonic() - started
            self._record(writer.RESULTS, program, mode, judgement, seconds, finding)

    def notice(self, text: str) -> None:
        self.note(Note(kind="notice", text=text))

    def note(self, note: Note) -> None:
        writer.append(Path(self.plan.folder), writer.NOTES, note)

    def publish(self, finding: Finding) -> None:
        writer.append(Path(self.plan.folder), writer.FINDINGS, finding)

    def _record(
        self,
        journal: str,
        program: Program,
        mode: str,
        judgement: Judgement,
        seconds: float,
        finding: str | None,
        reused: str = "",
    ) -> None:
        judgement = as_reported(program, mode, judgement)
        self.tried[program.world_size] += journal == writer.RESULTS and judgement.tried
        result = Result(
            case=program.id,
            op=program.op,
            mode=mode,
            dynamic=program.dynamic,
            world_size=program.world_size,
            dtype=program.dtype,
            verdict=judgement.verdict,
            seconds=round(seconds, 4),
            finding=finding,
            message=judgement.message,
            calls=len(program.expected[0]),
            reused=reused,
            reason=judgement.reason,
            tried=judgement.tried,
            hangs=judgement.hangs,
            spec=program.spec,
        )
        writer.append(Path(self.plan.folder), journal, result)

    def _new(self, diagnosis: Diagnosis) -> None:
        finding = self.dossiers.new(
            diagnosis, blame=not self.clock.out_of_time(), thorough=not self.clock.short_of_time()
        )
        self.new_findings[finding.id] = f"{finding.title}: {finding.message}"
        self.publish(finding)
        failure = diagnosis.failure
        if (
            failure.program.case and not failure.program.patch
        ):  # so that --cases-from and diff have the minimal case too
            for mode in finding.modes:
                self._record(writer.RESULTS, failure.program, mode, diagnosis.by_mode[mode], 0.0, finding.id)

    def _lapsed(self, lapse: Lapse) -> None:
        program, judgement = lapse.program, lapse.judgement
        text = f"{judgement.verdict} in {program.id} ({lapse.mode}), but not on fresh workers: {judgement.message}"
        self.note(Note(kind="notice", text=text, data={"case": program.id, "verdict": judgement.verdict}))
        if lapse.op:
            finding = self.dossiers.recurring(lapse)
            self.new_findings[finding.id] = f"{finding.title}: {finding.message}"
            self.hit.add(finding.id)
            self.publish(finding)
            self._record(writer.RESULTS, program, lapse.mode, judgement, judgement.outcome.waited, finding.id)

    def _known(self, entry: Entry, failure: Failure) -> None:
        if entry.id not in self._described or failure.program.case == entry.witness:
            self._described.add(entry.id)
            self.publish(self.dossiers.known(entry, failure, "known"))

    def _workers_joined(self, identities: list[dict[str, Any]]) -> None:
        self.applied_fixes = identities[0]["fixes"]["applied"]
        if len(identities) not in self._sizes_joined:
            self._sizes_joined.add(len(identities))
            self.note(Note(kind="workers", data=identities))
