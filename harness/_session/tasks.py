"""The units of work that become pytest items."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness._catalog import Collective
from harness._errors import ConformError
from harness._render import user_program
from harness._render.builder import render
from harness._render.choices import Inapplicable
from harness._render.program import Program
from harness._session.bench import Bench
from harness._session.check import check_file
from harness._session.doctor import examinations
from harness._session.stored import finding_cases, rerun, stored_cases
from harness._session.witness import run_witness
from harness._settings import Plan
from harness._store.reader import StoredRun
from harness._triage.known import Entry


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
    if options.doctor:
        (size,) = plan.world_sizes
        return [Task("doctor", name, size, anchor, action) for name, action in examinations(plan, entries)]
    if options.cases_from:
        return [
            Task(op, f"world{size}", size, anchor, partial(rerun, cases, bool(options.only)))
            for (size, op), cases in stored_cases(plan, StoredRun.open(options.cases_from)).items()
        ]
    # An earlier run's new findings, so that one does not vanish just because the seed changed.
    tasks = [
        Task(f.op, f"carried-{f.id}", 0, catalog[f.op].path, partial(rerun, finding_cases(f, f.modes), True))
        for f in (StoredRun.open(options.carry).findings() if options.carry else ())
        if f.state == "new" and f.op in catalog
    ]
    for entry in entries:
        if entry.covers_place(plan) and any(map(entry.covers_mode, plan.modes)):
            program = _witness(entry, catalog, plan)
            tasks.append(Task(program.op, entry.id, 0, catalog[program.op].path, partial(run_witness, entry)))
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
