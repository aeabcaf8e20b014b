"""Gathers what a reader needs about a finding: blame, values side by side, logs and the repro."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from harness._config import as_code
from harness._families.registry import Families
from harness._families.subject import Subject
from harness._judge.compare import elements, unpack, wrong_elements
from harness._judge.errors import first_error
from harness._judge.verdict import Judgement
from harness._known.entries import Entry
from harness._modes import EAGER, MODES, compile_arguments, uses_inductor
from harness._program.forms import Expected
from harness._settings import Plan
from harness._store.records import Column, Evidence, Finding, Rung, State
from harness._triage import identity
from harness._triage.diagnosis import Diagnosis
from harness._triage.repro import program_first, repro_script
from harness._triage.training_repro import training_repro
from harness._triage.triggers import triggers
from harness._trials.executor import Executor
from harness._trials.failure import Failure, tries_for
from harness._trials.lapses import Lapse

_SHOWN_ELEMENTS = 24
_SHOWN_RANKS = 8


class Dossiers:
    def __init__(self, plan: Plan, executor: Executor, families: Families) -> None:
        self._plan, self._backend, self._executor, self._families = plan, executor.backend, executor, families

    def new(self, diagnosis: Diagnosis, *, blame: bool, thorough: bool) -> Finding:
        failure, state = diagnosis.failure, diagnosis.state
        finding = self._finding(diagnosis.id, state, diagnosis.title, failure, diagnosis.by_mode, diagnosis.hit_rate)
        finding.minimal, finding.control = diagnosis.minimal, diagnosis.control
        finding.where, finding.switches = list(diagnosis.where), list(diagnosis.switches)
        finding.ladder = self._ladder(diagnosis, thorough) if blame else []
        finding.first_layer = next((rung.mode for rung in finding.ladder if rung.same_fault), failure.mode)
        if diagnosis.entry:
            finding.entry = diagnosis.entry.to_toml()
        return finding

    def of_file(
        self, name: str, title: str, failure: Failure, by_mode: Mapping[str, Judgement], hit_rate: float
    ) -> Finding:
        finding = self._finding(name, "new", title, failure, by_mode, hit_rate)
        finding.program = failure.subject.case.source
        return finding

    def recurring(self, lapse: Lapse) -> Finding:
        """No case shows it at will, so it is not shrunk, and its repro repeats the case in which it last came."""
        verdict, rate = lapse.judgement.verdict, lapse.count / lapse.runs
        name = identity.as_id(f"{lapse.op}-{verdict}-intermittent")
        title = f"{lapse.op} {'hangs' if verdict == 'hang' else 'crashes'} now and then"
        message = f"{lapse.count} of {lapse.runs} runs ({rate:.1%}), and never on the retry: {lapse.judgement.message}"
        failure = Failure(lapse.subject, lapse.mode, replace(lapse.judgement, message=message))
        state: State = "old" if self._plan.is_its_own_baseline else "new"
        finding = self._finding(name, state, title, failure, {lapse.mode: failure.judgement}, rate)
        finding.op, finding.minimal = lapse.op, False
        if (family := self._families[lapse.subject.family]).searched:
            entry = identity.draft_entry(family, name, failure, [lapse.mode], self._plan)
            anywhere = {"title": title, "ops": [lapse.op], "traits": []}
            finding.entry = entry.model_copy(update=anywhere).to_toml()
        return finding

    def unseen(self, carried: Finding, subject: Subject, mode: str) -> Finding:
        """An old fault that did not show tonight. Its repro is written anew, since the stored one is only data."""
        failure = Failure(subject, mode, Judgement(carried.verdict, carried.message))
        finding = self._finding(carried.id, "old", carried.title, failure, {}, carried.hit_rate)
        finding.where, finding.minimal, finding.control = carried.where, carried.minimal, "It did not show in this run."
        return finding

    def known(self, entry: Entry, failure: Failure, state: State, control: str = "", hit_rate: float = 1) -> Finding:
        subject, by_mode = failure.subject, {failure.mode: failure.judgement}
        compiled_only = failure.mode != EAGER and not entry.covers_mode(EAGER) and not subject.source.training
        if compiled_only and state == "known" and "wrong" in entry.bare_verdicts:
            by_mode[EAGER] = self._executor.trial(subject, EAGER)
        finding = self._finding(entry.id, state, entry.title, failure, by_mode, hit_rate)
        finding.minimal = subject.case == entry.witness
        finding.cause, finding.link = entry.cause, entry.report
        finding.fix, finding.workaround = entry.fix, entry.workaround
        finding.basis, finding.related, finding.control = entry.basis or "", entry.related, control
        finding.known_by = "its entry, and a replay on a control build" if control else "its entry"
        finding.doc, finding.where = entry.doc or finding.doc, entry.where
        if state == "fixed":
            finding.verdict, finding.message = entry.bare_verdicts[0], "Its example case no longer fails."
        return finding

    def _finding(
        self, name: str, state: State, title: str, failure: Failure, by_mode: Mapping[str, Judgement], hit_rate: float
    ) -> Finding:
        subject, judgement = failure.subject, failure.judgement
        family, error = self._families[subject.family], first_error(judgement.outcome)
        logs = judgement.outcome.logs or self._executor.pool.logs()
        return Finding(
            id=name,
            op=subject.op,
            verdict=judgement.verdict,
            modes=[m for m in MODES if m == failure.mode or (m in by_mode and judgement.resembles(by_mode[m]))],
            state=state,
            title=title,
            message=judgement.message,
            repro=f"repro/{name}.py",
            case=subject.id,
            spec=subject.spec,
            world_size=subject.world_size,
            family=subject.family,
            program=program_first(subject.source),
            triggers=triggers(identity.telling_traits(family, subject), failure),
            hit_rate=hit_rate,
            found_after=round(time.time() - self._plan.started, 1),
            evidence=_evidence(subject, judgement, by_mode),
            detail=error["traceback"] if error else "\n".join(map(str, judgement.mismatches[:12])),
            logs={rank: log[-4000:] for rank, log in logs.items() if log.strip()},
            doc=target.doc if (target := family.targets.get(subject.op)) else "",
            script=self._script(title, failure, hit_rate),
        )

    def _script(self, title: str, failure: Failure, hit_rate: float) -> str:
        subject, judgement = failure.subject, failure.judgement
        patches = {"conform_preload": self._plan.preload[0]} if self._plan.preload else {}
        if self._plan.options.fix or subject.patch.fixes:
            from harness.fixes._export import exported_module  # the fixes load Dynamo, which takes seconds

            names = () if self._plan.options.fix else subject.patch.fixes
            patches["conform_fixes"] = exported_module() + f"\napply({', '.join(map(repr, names))})\n"
        release, backend = self._plan.environment["torch"], self._backend.at(subject.world_size)
        common: dict[str, Any] = {
            "title": f"{title} (torch {release}, {backend.label})",
            "arguments": compile_arguments(failure.mode, subject.source.dynamic, not judgement.broke_graph, release),
            "tries": tries_for(hit_rate),
            "patches": patches,
            "folders": self._plan.folders,
            "config": as_code(self._executor.options.config(subject, failure.mode).items()),
        }
        if subject.source.training:
            return training_repro(subject.source, backend, **common)
        ordered = judgement.verdict == "wrong" and not judgement.mismatches and subject.expected.in_step
        expected = self._executor.expected(subject).in_full
        if judgement.verdict == "unsupported":  # then the refusal is the fault
            expected = replace(expected, refusals=())
        return repro_script(subject.source, expected, failure.mode, backend, ordered=ordered, **common)

    def _ladder(self, diagnosis: Diagnosis, thorough: bool) -> list[Rung]:
        """Inductor is tried only if the run uses it: it may have no C++ compiler here."""
        failure, subject = diagnosis.failure, diagnosis.failure.subject
        rungs: list[Rung] = []
        with_inductor = any(map(uses_inductor, self._plan.modes))
        for mode in sorted({*self._backend.ladder, failure.mode}, key=MODES.index):
            shapes = ["static"] if mode == EAGER else dict.fromkeys(["static", "dynamic", subject.source.dynamic])
            for dynamic in shapes if with_inductor or not uses_inductor(mode) else ():
                judgement = diagnosis.by_mode.get(mode) if dynamic == subject.source.dynamic else None
                if judgement is None and not thorough and any(rung.same_fault for rung in rungs):
                    continue
                source = replace(subject.source, dynamic=dynamic)
                for _ in range(0 if judgement else min(10, tries_for(diagnosis.hit_rate))):
                    judgement = self._executor.trial(replace(subject, source=source), mode, rigour=failure.rigour)
                    if judgement.is_fault:
                        break
                assert judgement is not None
                same = failure.judgement.resembles(judgement)
                rungs.append(Rung(mode=mode, dynamic=dynamic, verdict=judgement.verdict, same_fault=same))
        return rungs


def _evidence(subject: Subject, judgement: Judgement, by_mode: Mapping[str, Judgement]) -> list[Evidence]:
    """The first wrong tensor, or else the first result, on every rank."""
    first = judgement.mismatches[0] if judgement.mismatches else None
    round_ = first.round if first else 0
    start = first.position - first.position % _SHOWN_ELEMENTS if first else 0
    evidence = []
    for rank in range(min(subject.world_size, _SHOWN_RANKS)):
        values = subject.expected.in_full.at(rank, round_)
        tensors = {k: e for k, e in values.items() if e and isinstance(e.value, torch.Tensor)}
        name = first.name if first else next((key for key, e in tensors.items() if e.role == "result"), "")
        if name not in tensors or subject.expected.must_reject:
            continue
        wanted = tensors[name].value
        columns = [Column(label="expected", note=_form(wanted), values=elements(wanted, start, _SHOWN_ELEMENTS))]
        for mode in sorted(by_mode, key=MODES.index):
            columns.append(_column(mode, by_mode[mode], rank, round_, name, tensors[name], start))
        evidence.append(Evidence(rank=rank, name=name, start=start, columns=columns))
    return evidence


def _column(
    mode: str, judgement: Judgement, rank: int, round_: int, name: str, expected: Expected, start: int
) -> Column:
    rounds = judgement.outcome.replies.get(rank, {}).get("rounds", [])
    if round_ >= len(rounds) or not isinstance(rounds[round_].get(name), dict):
        return Column(label=mode, note=judgement.verdict)
    actual = unpack(rounds[round_][name])
    values = elements(actual, start, _SHOWN_ELEMENTS)
    comparable = (actual.shape, actual.dtype) == (expected.value.shape, expected.value.dtype)
    differs = wrong_elements(actual, expected)[start : start + len(values)].tolist() if comparable else []
    return Column(label=mode, note=_form(actual), values=values, differs=differs)


def _form(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {tuple(tensor.shape)}"
