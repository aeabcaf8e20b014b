"""Gathers what a reader needs about a finding: blame, values side by side, logs and the repro."""

import time
from collections.abc import Mapping
from dataclasses import replace

import torch

from harness._backends.base import Backend
from harness._catalog import Collective
from harness._judge.compare import elements, unpack, wrong_elements
from harness._judge.errors import first_error
from harness._judge.executor import Executor
from harness._judge.lapses import Lapse
from harness._judge.verdict import Judgement
from harness._modes import EAGER, MODES, compile_arguments, uses_inductor
from harness._render.program import Expected, Program
from harness._settings import Plan
from harness._store.records import Column, Evidence, Finding, Rung, State
from harness._triage import identity
from harness._triage.failure import Diagnosis, Failure, tries_for
from harness._triage.known import Entry
from harness._triage.repro import repro_script

_SHOWN_ELEMENTS = 24
_SHOWN_RANKS = 8


class Dossiers:
    def __init__(self, plan: Plan, backend: Backend, executor: Executor, catalog: Mapping[str, Collective]) -> None:
        self._plan, self._backend, self._executor, self._catalog = plan, backend, executor, catalog

    def new(self, diagnosis: Diagnosis, *, blame: bool, thorough: bool) -> Finding:
        failure = diagnosis.failure
        title = identity.title(failure.program, failure.mode, failure.judgement.verdict)
        finding = self._finding(diagnosis.id, "new", title, failure, diagnosis.by_mode, diagnosis.hit_rate)
        finding.minimal = diagnosis.minimal
        finding.ladder = self._ladder(diagnosis, thorough) if blame else []
        finding.first_layer = next((rung.mode for rung in finding.ladder if rung.same_fault), failure.mode)
        if diagnosis.entry:
            finding.entry = _to_paste(diagnosis.entry, diagnosis.hit_rate)
        return finding

    def recurring(self, lapse: Lapse) -> Finding:
        """No case shows it at will, so it is not shrunk, and its repro repeats the case in which it last came."""
        verdict, rate = lapse.judgement.verdict, lapse.count / lapse.runs
        name = identity.as_id(f"{lapse.op}-{verdict}-intermittent")
        title = f"{lapse.op} {'hangs' if verdict == 'hang' else 'crashes'} now and then"
        message = f"{lapse.count} of {lapse.runs} runs ({rate:.1%}), and never on the retry: {lapse.judgement.message}"
        failure = Failure(lapse.program, lapse.mode, replace(lapse.judgement, message=message))
        finding = self._finding(name, "new", title, failure, {lapse.mode: failure.judgement}, rate)
        finding.op, finding.minimal = lapse.op, False
        if lapse.program.case:
            torch = self._plan.environment["torch"]
            entry = identity.draft_entry(
                name, lapse.program, lapse.judgement, [lapse.mode], self._plan.transport, torch
            )
            anywhere = {"title": title, "ops": [lapse.op], "traits": [], "trigger": []}
            finding.entry = _to_paste(entry.model_copy(update=anywhere), rate)
        return finding

    def known(self, entry: Entry, failure: Failure, state: State) -> Finding:
        program, by_mode = failure.program, {failure.mode: failure.judgement}
        if failure.mode != EAGER and not entry.covers_mode(EAGER) and state == "known" and "wrong" in entry.verdicts:
            by_mode[EAGER] = self._executor.trial(program, EAGER)
        finding = self._finding(entry.id, state, entry.title, failure, by_mode, entry.hit_rate)
        finding.minimal = program.case == entry.witness
        finding.cause, finding.link = entry.cause, entry.link
        finding.fix, finding.workaround = entry.fix, entry.workaround
        finding.basis, finding.known_by, finding.related = entry.basis or "", entry.known_by, entry.related
        finding.doc = entry.doc or finding.doc
        if state == "fixed":
            finding.verdict, finding.message = entry.verdicts[0], "Its witness now passes."
        return finding

    def _finding(
        self,
        name: str,
        state: State,
        title: str,
        failure: Failure,
        by_mode: Mapping[str, Judgement],
        hit_rate: float,
    ) -> Finding:
        program, judgement = failure.program, failure.judgement
        error = first_error(judgement.outcome)
        logs = judgement.outcome.logs or self._executor.pool.logs()
        return Finding(
            id=name,
            op=program.op,
            verdict=judgement.verdict,
            modes=[m for m in MODES if m == failure.mode or (m in by_mode and judgement.resembles(by_mode[m]))],
            state=state,
            title=title,
            message=judgement.message,
            repro=f"repro/{name}.py",
            case=program.id,
            spec=program.spec,
            world_size=program.world_size,
            program=program.text,
            hit_rate=hit_rate,
            found_after=round(time.time() - self._plan.started, 1),
            evidence=_evidence(program, judgement, by_mode),
            detail=error["traceback"] if error else "\n".join(map(str, judgement.mismatches[:12])),
            logs={rank: log[-4000:] for rank, log in logs.items() if log.strip()},
            doc=self._catalog[program.op].doc if program.case else "",
            script=self._script(title, failure, hit_rate),
        )

    def _script(self, title: str, failure: Failure, hit_rate: float) -> str:
        program, judgement = failure.program, failure.judgement
        patches = {"conform_preload": self._plan.preload[0]} if self._plan.preload else {}
        if self._plan.options.fix or program.patch.fixes:
            from harness.fixes._export import exported_module  # the fixes load Dynamo, which takes seconds

            names = () if self._plan.options.fix else program.patch.fixes
            patches["conform_fixes"] = exported_module() + f"\napply({', '.join(map(repr, names))})\n"
        if program.patch.config:
            patches["conform_config"] = "".join(
                f"import {name.partition('.config.')[0]}.config\n{name} = {value!r}\n"
                for name, value in program.patch.config
            )
        return repro_script(
            program,
            failure.mode,
            self._backend,
            title=f"{title} (torch {self._plan.environment['torch']}, {self._backend.label})",
            arguments=compile_arguments(
                failure.mode, program.dynamic, not judgement.broke_graph, self._plan.environment["torch"]
            ),
            tries=tries_for(hit_rate),
            refusals=[refusal.pattern for refusal in self._executor.refusals(program)],
            patches=patches,
        )

    def _ladder(self, diagnosis: Diagnosis, thorough: bool) -> list[Rung]:
        """Inductor is tried only if the run uses it: it may have no C++ compiler here."""
        failure = diagnosis.failure
        rungs: list[Rung] = []
        with_inductor = any(map(uses_inductor, self._plan.modes))
        for mode in sorted({*self._backend.ladder, failure.mode}, key=MODES.index):
            shapes = ["static"] if mode == EAGER else dict.fromkeys(["static", "dynamic", failure.program.dynamic])
            for dynamic in shapes if with_inductor or not uses_inductor(mode) else ():
                judgement = diagnosis.by_mode.get(mode) if dynamic == failure.program.dynamic else None
                if judgement is None and not thorough and any(rung.same_fault for rung in rungs):
                    continue
                for _ in range(0 if judgement else min(10, tries_for(diagnosis.hit_rate))):
                    judgement = self._executor.trial(
                        replace(failure.program, dynamic=dynamic), mode, rigour=failure.rigour
                    )
                    if judgement.is_fault:
                        break
                assert judgement is not None
                same = failure.judgement.resembles(judgement)
                rungs.append(Rung(mode=mode, dynamic=dynamic, verdict=judgement.verdict, same_fault=same))
        return rungs


def _to_paste(entry: Entry, hit_rate: float) -> str:
    return entry.model_copy(update={"hit_rate": float(f"{hit_rate:.2g}")}).to_toml()


def _evidence(program: Program, judgement: Judgement, by_mode: Mapping[str, Judgement]) -> list[Evidence]:
    """The first wrong tensor, or else the first result, on every rank."""
    first = judgement.mismatches[0] if judgement.mismatches else None
    call = first.call if first else 0
    start = first.position - first.position % _SHOWN_ELEMENTS if first else 0
    evidence = []
    for rank, calls in enumerate(program.expected[:_SHOWN_RANKS]):
        tensors = {k: e for k, e in calls[call % len(calls)].items() if e and isinstance(e.value, torch.Tensor)}
        name = first.name if first else next((key for key, e in tensors.items() if e.role == "result"), "")
        if name not in tensors or program.must_reject:
            continue
        wanted = tensors[name].value
        columns = [
            Column(
                label="expected",
                note=str(tuple(wanted.shape)),
                values=elements(wanted, start, _SHOWN_ELEMENTS),
            )
        ]
        for mode in sorted(by_mode, key=MODES.index):
            columns.append(_column(mode, by_mode[mode], rank, call, name, tensors[name], start))
        evidence.append(Evidence(rank=rank, name=name, start=start, columns=columns))
    return evidence


def _column(mode: str, judgement: Judgement, rank: int, call: int, name: str, expected: Expected, start: int) -> Column:
    calls = judgement.outcome.replies.get(rank, {}).get("calls", [])
    if call >= len(calls) or not isinstance(calls[call].get(name), dict):
        return Column(label=mode, note=judgement.verdict)
    actual = unpack(calls[call][name])
    values = elements(actual, start, _SHOWN_ELEMENTS)
    comparable = (actual.shape, actual.dtype) == (expected.value.shape, expected.value.dtype)
    differs = (
        wrong_elements(actual, expected)[start : start + len(values)].tolist() if comparable else [True] * len(values)
    )
    return Column(label=mode, note=str(tuple(actual.shape)), values=values, differs=differs)
