"""The units of work that become pytest items."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from harness._backends import make_backend
from harness._errors import ConformError
from harness._families.files import FileFamily
from harness._families.registry import Families
from harness._families.stored import NOTHING_OWN, Own
from harness._families.subject import Subject
from harness._families.training import Trainings
from harness._known.entries import Entry
from harness._passes import FILE, load_passes
from harness._program.nodes import Inapplicable
from harness._search.shares import Item
from harness._session.doctor import examinations
from harness._session.engine import Engine
from harness._session.given import Given, carry, check_stored, own_code, run_given, stored_cases
from harness._session.plans import plan_tasks
from harness._session.witness import run_witness
from harness._settings import NO_BASELINE, Plan
from harness._store.reader import StoredRun
from harness._weights import POOLS

ANCHOR = Path(__file__).resolve().with_name("pytest.ini")  # lists the tasks that no case file declares


@dataclass(frozen=True)
class Task:
    """`path` is the file that pytest lists it under. Its work is an item for the scheduler, or anything else."""

    op: str
    label: str
    work: Item | Callable[[Engine], object]
    path: Path = ANCHOR
    asked: bool = True  # False for a known fault's example and a carried finding, which come with a search

    @property
    def name(self) -> str:
        return f"{self.op}[{self.label}]"

    @property
    def keywords(self) -> tuple[str, str]:
        """What -k reads."""
        return self.name, listed_as(self.path)


def listed_as(path: Path) -> str:
    """`-k dtensor.t` must not select all that is in `dtensor.toml`."""
    return path.name.removesuffix(".toml")


def list_tasks(plan: Plan, families: Families, entries: Sequence[Entry]) -> list[Task]:
    options = plan.options
    searched = [name for name, family in families.items() if family.searched or isinstance(family, Trainings)]
    if unknown := [name for name in options.families or () if name not in searched]:
        raise ConformError(f"--families has no family {unknown[0]!r}; choose from {', '.join(searched)}")
    _check_passes(plan)
    of_files = [family for family in families.values() if isinstance(family, FileFamily)]
    if given := [family.subject(case) for family in of_files for case in family.given(plan)]:
        if options.dtype and not any(subject.source.training for subject in given):
            raise ConformError("--dtype casts a training file; a program file makes its own `inputs`, so set it there")
        order = [str(Path(name).resolve()) for name in options.files]
        given.sort(key=lambda subject: (subject.world_size, order.index(subject.source.path)))
        own = Own({subject.case.file: subject.case.source for subject in given})
        in_each_mode = [(s, [Given(s.family, s.id, s.spec, mode, own=own) for mode in plan.modes]) for s in given]
        return [Task(s.op, f"world{s.world_size}", partial(run_given, runs, True)) for s, runs in in_each_mode]
    if options.doctor:
        return [Task("doctor", name, action) for name, action in examinations(plan, entries)]
    chosen = options.families or families
    own = own_code(options) if options.cases_from or options.carry else NOTHING_OWN
    if options.cases_from:
        tasks = []
        for (size, op), cases in stored_cases(plan, StoredRun.open(options.cases_from), own).items():
            if not options.families or cases[0].family in chosen:
                check_stored(cases, size, families)
                tasks.append(Task(op, f"world{size}", partial(run_given, cases, bool(options.only))))
        return tasks
    targets = {(name, op): target for name in chosen for op, target in families[name].targets.items()}
    if "inductor" not in make_backend(plan.device, plan.backend).modes:
        targets = {key: target for key, target in targets.items() if not (target.long or target.pooled)}
    plans = plan_tasks(plan, families)
    if options.families and not (plans or any(max(plan.world_sizes) >= each.min_size for each in targets.values())):
        raise ConformError(
            f"--families {','.join(chosen)} has no case for this device, these world sizes and these case files; "
            "choose another family, or at least 2 ranks on cpu or cuda"
        )
    paths = {key: target.path or ANCHOR for key, target in targets.items()}
    # An earlier run's findings, so that one does not vanish just because the seed or the budget changed.
    tasks = []
    earlier = (finding for folder in options.carry or () for finding in StoredRun.open(folder).findings())
    for f in {finding.id: finding for finding in earlier if finding.state in ("new", "old")}.values():
        covered = (f.family, f.op) in paths or (f.family in chosen and f.family == Trainings.name)
        if covered and (f.state == "new" or (f.state == "old" and plan.baseline not in (None, NO_BASELINE))):
            work = partial(carry, f, own)
            tasks.append(Task(f.op, f"carried-{f.id}", work, paths.get((f.family, f.op), ANCHOR), False))
    for entry in entries:
        searched_here = any(name == entry.family for name, _ in targets)
        if searched_here and entry.covers_place(plan) and any(map(entry.covers_mode, plan.modes)):
            op = _witness(entry, families, plan).op
            tasks.append(Task(op, entry.id, partial(run_witness, entry), paths.get((entry.family, op), ANCHOR), False))
    return [*tasks, *(Task(op, label, work) for op, label, work in plans)] + [
        Task(op, f"world{size}", Item(name, target, size), paths[name, op])
        for size in plan.world_sizes
        for (name, op), target in targets.items()
        if size >= target.min_size
    ]


def pooled(tasks: Sequence[Task]) -> list[Task]:
    """The selected operations that are searched together, as a few tasks at each world size."""
    by_size: dict[int, list[tuple[Task, Item]]] = defaultdict(list)
    for task in tasks:
        if isinstance(task.work, Item) and task.work.target.pooled:
            by_size[task.work.world_size].append((task, task.work))
    merged = []
    for alike in by_size.values():
        for at, (task, item) in enumerate(alike[:POOLS]):
            pool = tuple(each.op for each, _ in alike[at::POOLS])
            label = task.label + f"+{len(pool) - 1}" * (len(pool) > 1)
            merged.append(replace(task, label=label, work=replace(item, pool=pool)))
    return merged


def _check_passes(plan: Plan) -> None:
    passes = load_passes(Path(plan.cases)).passes
    if plan.options.passes and plan.options.files:
        raise ConformError(
            "--passes chooses passes for drawn programs; give your own program its options with --config"
        )
    if unknown := [name for name in plan.options.passes or () if name not in passes]:
        choices = f"choose from {', '.join(passes)}" if passes else f"{plan.cases} has no {FILE}"
        raise ConformError(f"--passes has no pass {unknown[0]!r}; {choices}")


def _witness(entry: Entry, families: Families, plan: Plan) -> Subject:
    where, family = f"{plan.known}: entry {entry.id}", families[entry.family]
    if unknown := [call.op for call in entry.witness.calls if not family.declares(call.op)]:
        raise ConformError(f"{where}: no case file declares the witness's {unknown[0]}; correct the name")
    try:
        subject = family.subject(entry.witness)
    except (Inapplicable, AttributeError, KeyError, RuntimeError, ValueError) as error:
        raise ConformError(f"{where}: the witness is not a valid case ({error}); copy one from a report") from error
    if subject.case != entry.witness or not entry.covers_calls(subject.traits):
        raise ConformError(
            f"{where}: the witness has options that do not apply, or lacks the entry's ops or traits; correct it"
        )
    return subject
