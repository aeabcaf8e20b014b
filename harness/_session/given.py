"""Runs cases that are given and not searched for: a user's files, a stored run's cases, or its new findings."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from harness._errors import ConformError, TaskError
from harness._families.base import Family
from harness._families.files import FileFamily, read_all
from harness._families.registry import Families
from harness._families.stored import NOTHING_OWN, Own, Refused, shown
from harness._families.subject import Subject
from harness._known.entries import load_known
from harness._program.nodes import Inapplicable
from harness._session.engine import Engine
from harness._session.witness import run_witness
from harness._settings import Options, Plan, shipped_cases
from harness._store.reader import StoredRun
from harness._store.records import Finding
from harness._trials.failure import tries_for


@dataclass(frozen=True)
class Given:
    family: str
    id: str
    spec: dict[str, Any]
    mode: str
    tries: int = 1
    reused: bool = False  # it shared the graph of the case before it
    own: Own = NOTHING_OWN
    carried: Finding | None = None


def own_code(options: Options) -> Own:
    """Also under --strict, which ignores the entries of known.toml, and so any mistake in it."""
    known, witnesses = Path(options.known or Path(options.cases or shipped_cases(), "known.toml")), []
    with suppress(ConformError):
        witnesses = [entry.witness for entry in load_known(known)]
    return Own(read_all(options.own_files or ()), witnesses)


def finding_cases(finding: Finding, modes: Iterable[str], own: Own) -> list[Given]:
    tries = tries_for(finding.hit_rate)
    return [Given(finding.family, finding.case, finding.spec, mode, tries, own=own) for mode in modes]


def carry(finding: Finding, own: Own, engine: Engine) -> None:
    """One of the backlog is replayed in one mode. It stays there if only chance can have spared it."""
    modes = [mode for mode in finding.modes if mode in engine.plan.modes][: 1 if finding.state == "old" else None]
    cases = [replace(each, carried=finding) for each in finding_cases(finding, modes, own)]
    run_given(cases, True, engine)
    spared = finding.hit_rate < 1 or engine.plan.is_its_own_baseline
    if finding.state == "old" and cases and spared and not engine.journal.hit:
        engine.journal.publish(engine.triager.dossiers.unseen(finding, _subject(cases[0], engine), modes[0]))


def check_stored(cases: Iterable[Given], world_size: int, families: Families) -> None:
    """Raises Refused, before any of them runs. A case that only cannot run here spoils no more than its item."""
    for given in (given for given in cases if given.family in families):
        with suppress(Inapplicable):
            if (size := _load(given, families[given.family]).world_size) != world_size:
                name = shown(given.id)
                raise Refused(f"stored case {name} has {size} ranks and not {world_size}; ask for an unedited folder")


def stored_cases(plan: Plan, stored: StoredRun, own: Own) -> dict[tuple[int, str], list[Given]]:
    """By world size and operation, in the order in which they ran."""
    only = plan.options.only
    findings = {finding.case: finding for finding in stored.findings() if only in (None, finding.id)}
    if only and findings:
        return {(f.world_size, f.op): finding_cases(f, plan.modes, own) for f in findings.values()}
    cases: dict[tuple[int, str], dict[tuple[str, str], Given]] = defaultdict(dict)
    for result in (*stored.results(), *stored.skipped()):
        if only in (None, result.case) and result.world_size in plan.world_sizes:
            tries = tries_for(findings[result.case].hit_rate) if result.case in findings else 1
            for mode in plan.modes if only else [result.mode]:
                reused = bool(result.reused) and not only
                each = Given(result.family, result.case, result.spec, mode, tries, reused, own)
                cases[result.world_size, result.op].setdefault((result.case, mode), each)
    return {key: list(found.values()) for key, found in sorted(cases.items())}


def run_given(cases: Iterable[Given], always: bool, engine: Engine) -> None:
    entries = [entry for entry in engine.known.entries if entry.covers_place(engine.plan) and not always]
    done: set[tuple[str, str]] = set()
    compiled: Subject | None = None
    for _, same_case in groupby(cases, key=lambda given: given.id):
        runs = list(same_case)
        subject = _subject(runs[0], engine)
        if isinstance(family := engine.families[subject.family], FileFamily):
            modes = [mode for mode in engine.plan.modes if any(run.mode == mode for run in runs)]
            engine.checks.judge(family, subject, modes, runs[0].tries)
            continue
        for entry in [entry for entry in entries if entry.witness == subject.case]:
            entries.remove(entry)
            done |= {(subject.id, mode) for mode in run_witness(entry, engine)}
        for given in (run for run in runs if run.mode in engine.plan.modes and (run.id, run.mode) not in done):
            after = (
                compiled if given.reused and compiled and compiled.source.function == subject.source.function else None
            )
            engine.check(subject, given.mode, tries=given.tries, always=always, after=after, carried=given.carried)
            compiled = after or subject


def _load(given: Given, family: Family[Any]) -> Any:
    try:
        return family.load(given.spec, given.own)
    except Refused as error:
        raise Refused(f"stored case {shown(given.id)} {error}") from error


def _subject(given: Given, engine: Engine) -> Subject:
    if not (family := engine.families.get(given.family)):
        raise TaskError(f"this conform has no family {given.family}; run its cases with the one that stored them")
    try:
        return family.subject(_load(given, family))
    except Refused as error:  # a carried one: the search goes on without it
        raise TaskError(str(error)) from error
    except (Inapplicable, KeyError) as error:
        raise TaskError(f"case {given.id} does not fit these case files ({error}); give the same --cases") from error
