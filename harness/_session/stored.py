"""Runs the cases of a stored run again: all of them, one of them, or its new findings."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness._case import Case
from harness._errors import TaskError
from harness._render.builder import render
from harness._render.choices import Inapplicable
from harness._render.program import Program
from harness._session.bench import Bench
from harness._session.check import check_file
from harness._session.witness import run_witness
from harness._settings import Plan
from harness._store.reader import StoredRun
from harness._store.records import Finding
from harness._triage.failure import tries_for


@dataclass(frozen=True)
class Stored:
    case: str
    spec: dict[str, Any]
    mode: str
    tries: int = 1
    reused: bool = False  # it shared the graph of the case before it


def finding_cases(finding: Finding, modes: Iterable[str]) -> list[Stored]:
    return [Stored(finding.case, finding.spec, mode, tries_for(finding.hit_rate)) for mode in modes]


def stored_cases(plan: Plan, stored: StoredRun) -> dict[tuple[int, str], list[Stored]]:
    """By world size and operation, in the order in which they ran."""
    only = plan.options.only
    findings = {finding.case: finding for finding in stored.findings() if only in (None, finding.id)}
    if only and findings:
        return {(f.world_size, f.op): finding_cases(f, plan.modes) for f in findings.values()}
    cases: dict[tuple[int, str], dict[tuple[str, str], Stored]] = defaultdict(dict)
    for result in (*stored.results(), *stored.skipped()):
        if only in (None, result.case) and result.world_size in plan.world_sizes:
            tries = tries_for(findings[result.case].hit_rate) if result.case in findings else 1
            for mode in plan.modes if only else [result.mode]:
                each = Stored(result.case, result.spec, mode, tries, bool(result.reused) and not only)
                cases[result.world_size, result.op].setdefault((result.case, mode), each)
    return {key: list(found.values()) for key, found in sorted(cases.items())}


def rerun(cases: Iterable[Stored], always: bool, bench: Bench) -> None:
    witnesses = defaultdict(list)
    for entry in (entry for entry in bench.entries if entry.covers_place(bench.plan) and not always):
        witnesses[entry.witness.id].append(entry)
    done: set[tuple[str, str]] = set()
    compiled: Program | None = None
    for stored, program in _rendered(cases, bench):
        for entry in witnesses.pop(stored.case, ()):
            done |= {(stored.case, mode) for mode in run_witness(entry, bench)}
        if stored.mode in bench.plan.modes and (stored.case, stored.mode) not in done:
            after = compiled if stored.reused and compiled and compiled.graph == program.graph else None
            bench.check(program, stored.mode, tries=stored.tries, always=always, after=after)
            compiled = after or program


def _rendered(cases: Iterable[Stored], bench: Bench) -> Iterator[tuple[Stored, Program]]:
    """A user's program is checked on the spot, once for all its modes."""
    checked = set()
    for stored in cases:
        spec = stored.spec
        if "source" not in spec:
            try:
                yield stored, render(Case.from_json(spec), bench.catalog)
            except (Inapplicable, KeyError) as error:
                raise TaskError(
                    f"case {stored.case} does not fit these case files ({error}); give the same --cases"
                ) from error
        elif stored.case not in checked:
            checked.add(stored.case)
            check_file(Path(spec["file"]), spec["source"], spec["world_size"], bench)
