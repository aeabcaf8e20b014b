"""The units of work that become pytest items, and what each does."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from harness._case import Case
from harness._draw.catalog import Collective
from harness._errors import ConformError
from harness._judge.verdict import Judgement
from harness._modes import EAGER
from harness._render import user_program
from harness._render.builder import render
from harness._render.choices import Inapplicable
from harness._render.program import Program
from harness._session.bench import Bench
from harness._settings import Plan
from harness._store.reader import StoredRun
from harness._store.records import Note
from harness._triage.known import Entry
from harness._triage.triager import Failure, tries_for


@dataclass(frozen=True)
class Task:
    """`path` is the file that pytest lists it under. A search has no `action`: it needs its allowance first."""

    op: str
    label: str
    world_size: int
    path: Path
    action: Callable[[Bench], object] | None = None

    @property
    def name(self) -> str:
        return f"{self.op}[{self.label}]"


def list_tasks(plan: Plan, catalog: Mapping[str, Collective], entries: Sequence[Entry], anchor: Path) -> list[Task]:
    """Tasks that no case file declares are listed under `anchor`."""
    options = plan.options
    if options.files:
        paths = [Path(name).resolve() for name in dict.fromkeys(options.files)]
        if len({path.stem for path in paths}) < len(paths):
            raise ConformError("two of these files have the same name, which their results go by; rename one")
        return [
            Task(
                path.stem,
                f"world{size}",
                size,
                anchor,
                partial(check_file, path, user_program.read_source(path), size),
            )
            for size in plan.world_sizes
            for path in paths
        ]
    if options.cases_from:
        return _stored_tasks(plan, StoredRun.open(options.cases_from), options.only, anchor)
    tasks = [] if not options.carry else _carried_tasks(StoredRun.open(options.carry), catalog)
    for entry in entries:
        if entry.covers_backend(plan.transport) and any(map(entry.covers_mode, plan.modes)):
            program = _witness(entry, catalog, plan)
            tasks.append(Task(program.op, entry.id, 0, catalog[program.op].path, partial(run_witness, entry, program)))
    for size in plan.world_sizes:
        tasks += [Task(op.name, f"world{size}", size, op.path) for op in catalog.values() if size >= op.min_size]
    return tasks


def _witness(entry: Entry, catalog: Mapping[str, Collective], plan: Plan) -> Program:
    where = f"{plan.known}: entry {entry.id}"
    if unknown := [call.op for call in entry.witness.calls if call.op not in catalog]:
        raise ConformError(f"{where}: no case file declares the witness's {unknown[0]}; correct the name")
    try:
        program = render(entry.witness, catalog)
    except (Inapplicable, AttributeError, RuntimeError, ValueError) as error:
        raise ConformError(f"{where}: the witness is not a valid case ({error}); copy one from a report") from error
    if program.case != entry.witness or not entry.covers_calls(program.traits):
        raise ConformError(
            f"{where}: the witness has options that do not apply, or lacks the entry's ops or traits; correct it"
        )
    return program


def run_witness(entry: Entry, program: Program, bench: Bench) -> list[str]:
    """Gives the modes that it ran in. Outside an entry's releases the witness is an ordinary case, so a
    fault that comes back is new."""
    if program.world_size not in bench.plan.world_sizes and bench.plan.device == "tpu":
        program = render(replace(entry.witness, world_size=bench.plan.world_sizes[0]), bench.catalog)
    if bench.executor.cannot_run(program):
        return []
    done = []
    excused = entry in bench.triager.known
    passed: Failure | None = None
    for mode in filter(entry.covers_mode, bench.plan.modes):
        done.append(mode)
        started = time.monotonic()
        # A hang that is expected needs no second, longer wait.
        judgement = bench.triager.repeat(program, mode, tries_for(entry.hit_rate), confirm=not excused)
        bench.settle(program, mode, judgement, time.monotonic() - started)
        if judgement.is_fault or judgement.verdict == "unknown" or not bench.in_range(entry):
            passed = None
            break
        # A clear refusal mends a silent fault, on a backend that is known to have had it.
        refused_now = judgement.detail and entry.backends and "error" not in entry.verdicts
        if judgement.verdict == "unsupported" and not refused_now:
            return done
        if judgement.verdict != "graph-break":
            passed = passed or Failure(program, mode, judgement)
    if passed:
        bench.publish(bench.dossiers.known(entry, passed, "fixed"))
    if excused and entry.id not in bench.hit:
        bench.note(Note(kind="unmatched", text=entry.id))
    return done


def check_file(path: Path, source: str, world_size: int, bench: Bench) -> None:
    program = user_program.unjudged(path, source, world_size)
    stated = None
    if expectation := user_program.expectation_program(program):
        evaluated = bench.executor.trial(expectation, EAGER)
        if not _returned(evaluated):
            raise _unusable(bench, path, evaluated)
        stated = evaluated.outcome
    eager = bench.executor.trial(program, EAGER)
    if eager.verdict == "unknown":
        raise _unusable(bench, path, eager)
    if stated or _returned(eager):
        program = user_program.with_reference(program, stated, eager.outcome if _returned(eager) else None)
    elif eager.verdict == "error":
        program = replace(program, must_reject=f"a call that eager rejects ({eager.message})")
    else:  # it hangs or crashes, which is a finding, but leaves nothing to compare with
        bench.settle(program, EAGER, eager, 0.0)
        return
    judged = []
    for mode in bench.plan.modes:
        started = time.monotonic()
        judged.append((mode, bench.executor.trial(program, mode), time.monotonic() - started))
    if program.must_reject and all(judgement.verdict == "pass" for _, judgement, _ in judged):
        raise TaskError(f"{path} raises in every mode ({eager.message}); fix it, or give it an `expected`")
    for mode, judgement, seconds in judged:
        bench.settle(program, mode, judgement, seconds)


class TaskError(ConformError):
    """Bad input that spoils one item. The others still run."""


def _returned(judgement: Judgement) -> bool:
    """With no reference yet, a program that returns anything is judged wrong."""
    return judgement.verdict in ("pass", "wrong")


def _unusable(bench: Bench, path: Path, judgement: Judgement) -> TaskError:
    cause = judgement.message.removeprefix("the arguments could not be built: ")
    return TaskError(f"{path} failed on import, or in `inputs` or `expected` ({cause}); fix it for {bench.plan.python}")


# A stored case, the modes to run it in, and how many times.
Stored = tuple[dict[str, Any], list[str], int]


def _stored_tasks(plan: Plan, stored: StoredRun, only: str | None, anchor: Path) -> list[Task]:
    cases: dict[tuple[int, str], dict[str, Stored]] = defaultdict(dict)
    findings = {finding.case: finding for finding in stored.findings() if only in (None, finding.id)}
    if only and findings:
        for finding in findings.values():
            cases[finding.world_size, finding.op][finding.case] = (
                finding.spec,
                plan.modes,
                tries_for(finding.hit_rate),
            )
    else:
        for result in (*stored.results(), *stored.skipped()):
            if only in (None, result.case) and result.world_size in plan.world_sizes:
                tries = tries_for(findings[result.case].hit_rate) if result.case in findings else 1
                _, modes, _ = cases[result.world_size, result.op].setdefault(result.case, (result.spec, [], tries))
                modes += [mode for mode in (plan.modes if only else [result.mode]) if mode not in modes]
    return [
        Task(op, f"world{size}", size, anchor, partial(rerun, list(found.values()), bool(only)))
        for (size, op), found in sorted(cases.items())
    ]


def _carried_tasks(stored: StoredRun, catalog: Mapping[str, Collective]) -> list[Task]:
    """An earlier run's new findings, so that one does not vanish just because the seed changed."""
    return [
        Task(
            f.op,
            f"carried-{f.id}",
            0,
            catalog[f.op].path,
            partial(rerun, [(f.spec, f.modes, tries_for(f.hit_rate))], True),
        )
        for f in stored.findings()
        if f.state == "new" and f.op in catalog
    ]


def rerun(cases: Iterable[Stored], always: bool, bench: Bench) -> None:
    witnesses = {entry.witness.id: entry for entry in bench.entries}
    for spec, modes, tries in cases:
        if "source" in spec:
            check_file(Path(spec["file"]), spec["source"], spec["world_size"], bench)
            continue
        case = Case.from_json(spec)
        try:
            program = render(case, bench.catalog)
        except (Inapplicable, KeyError) as error:
            raise TaskError(f"case {case.id} does not fit these case files ({error}); give the same --cases") from error
        if case.id in witnesses and not always and witnesses[case.id].covers_backend(bench.plan.transport):
            done = run_witness(witnesses[case.id], program, bench)
            modes = [mode for mode in modes if mode not in done]
        for mode in modes:
            if mode in bench.plan.modes:
                bench.check(program, mode, tries=tries, always=always)
