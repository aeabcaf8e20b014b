"""Collection: each task is a pytest item, and running it is running the task."""

import gc
import math
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest
import torch

from harness._cache import prune_compile_caches
from harness._catalog import load_catalog
from harness._errors import ConformError, TaskError
from harness._modes import EAGER
from harness._session.bench import Bench
from harness._session.search import learn_refusals, search
from harness._session.shares import TRACED_WEIGHT, Allowance, cases_owed, quick_counts, size_weight
from harness._session.tasks import Task, list_tasks
from harness._session.terminal import Terminal
from harness._settings import Plan
from harness._triage.known import load_known

ANCHOR = Path(__file__).resolve().with_name("pytest.ini")
_PRUNING_SECONDS = 300
_REPORT_SECONDS = 2  # kept back from the budget
_LEARNING_SHARE = 0.25  # of the budget or the limit, at most
_RESERVE = 0.25  # of the limit, kept back evenly for the items still to come


class Workload:
    """The plugin of a process that collects and runs items. Making one checks every file that it reads."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.catalog = load_catalog(Path(plan.cases))
        self.entries = load_known(Path(plan.known)) if plan.known and not plan.options.files else []
        self.tasks = list_tasks(plan, self.catalog, self.entries, ANCHOR)
        self.bench: Bench | None = None
        self._searches: list[Task] = []
        self._companions: list[str] = []
        self._next_pruning = 0.0
        self._refusals_learned = False
        self._size_ends: dict[int, float] = {}
        self._mine: list[Task] = []  # the searches of this shard

    def attach(self, plan: Plan, terminal: Terminal) -> None:
        self.plan = plan
        torch.set_num_threads(1)  # the oracle's idle threads would spin on the workers' cores
        gc.freeze()
        slot = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % plan.jobs
        self.bench = Bench(plan, self.catalog, self.entries, slot, terminal.say)

    @pytest.hookimpl(wrapper=True)
    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> Any:
        others = yield
        if any(task.path == file_path.resolve() for task in self.tasks):
            return [TaskFile.from_parent(parent, path=file_path, workload=self)]
        return others

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """Witnesses first, then by world size: a change of size costs new workers."""
        order = {task.name: at for at, task in enumerate(self.tasks)}
        items.sort(key=lambda item: order.get(item.name, -1))
        ours = [item for item in items if isinstance(item, TaskItem)]
        self._searches = [item.task for item in ours if item.task.action is None]
        self._companions = sorted({task.op for task in self._searches if self.catalog[task.op].traced})
        if shard := self.plan.options.shard:
            dropped = {id(item) for at, item in enumerate(ours) if at % shard[1] != shard[0] - 1}
            items[:] = [item for item in items if id(item) not in dropped]
        self._mine = [item.task for item in items if isinstance(item, TaskItem) and item.task.action is None]

    def pytest_unconfigure(self) -> None:
        if self.bench:
            self.bench.pool.close()

    def run(self, task: Task) -> None:
        bench = self.bench
        assert bench is not None
        bench.hit.clear()
        if time.monotonic() >= self._next_pruning:
            prune_compile_caches()
            self._next_pruning = time.monotonic() + _PRUNING_SECONDS
        if task.action:
            task.action(bench)
        else:
            bench.pool.prepare(task.world_size)  # before the clock for this item starts
            self._learn_refusals(bench, task.world_size)
            search(bench, task.op, task.world_size, self._companions, self._allowance(task, bench))
        if new := [f"{name}: {bench.new_findings[name]}" for name in sorted(bench.hit) if name in bench.new_findings]:
            pytest.fail("\n".join(new), pytrace=False)

    def _learn_refusals(self, bench: Bench, world_size: int) -> None:
        plan = self.plan
        if bench.backend.costly_groups and EAGER in plan.modes and not self._refusals_learned:
            self._refusals_learned = True
            ops = list(dict.fromkeys(task.op for task in self._searches))
            size = next((size for size in plan.world_sizes if size > 1), world_size)  # a lone rank cannot send
            learn_refusals(bench, ops, size, time.time() + _LEARNING_SHARE * (plan.budget or plan.limit or math.inf))
            bench.pool.prepare(world_size)

    def _allowance(self, task: Task, bench: Bench) -> Allowance:
        plan = self.plan

        def within_reach(tasks: Sequence[Task]) -> list[Task]:
            return [each for each in tasks if each is task or each.op not in bench.out_of_reach]

        if plan.budget is None:
            searches = within_reach(self._searches)
            traced = [self.catalog[each.op].traced for each in searches]
            to_come = 1 - (self._mine.index(task) + 1) / len(self._mine)
            cutoff = plan.started + plan.limit * (1 - _RESERVE * to_come) if plan.limit else math.inf
            return Allowance(quick_counts(plan.modes, traced, searches.index(task), bench.backend.pace), cutoff)
        # A share of what is left, so that time lost to shrinking is made up evenly.
        later = within_reach(self._mine[self._mine.index(task) :])
        alike = [each for each in later if each.world_size == task.world_size]
        now = time.time()
        left = plan.started + plan.budget - _REPORT_SECONDS - now
        # Each world size has an end of its own, so that what the small ones overspend does not starve the large.
        end = self._size_ends.setdefault(task.world_size, now + left * self._weight(alike) / self._weight(later))
        share = (end - now) * min(1.0, plan.jobs * self._weight([task]) / self._weight(alike))
        # Later items will need triage too, and keep at least half of their time.
        searching = 1 - min(0.3, bench.clock.triage_seconds / (now - plan.started)) * (1 - share / max(left, 1))
        least = cases_owed({size: bench.tried[size] for size in self._size_ends}, task.world_size, len(alike))
        return Allowance(seconds=share * searching, deadline=(now + share + end) / 2, least=least)

    def _weight(self, tasks: Sequence[Task]) -> float:
        return sum(size_weight(t.world_size) * (TRACED_WEIGHT if self.catalog[t.op].traced else 1.0) for t in tasks)


class TaskFile(pytest.File):
    def __init__(self, *, workload: Workload, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.workload = workload

    def collect(self) -> Iterator[pytest.Item]:
        for task in self.workload.tasks:
            if task.path == self.path.resolve():
                yield TaskItem.from_parent(self, name=task.name, task=task, workload=self.workload)


class TaskItem(pytest.Item):
    def __init__(self, *, task: Task, workload: Workload, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.task, self.workload = task, workload

    def runtest(self) -> None:
        try:
            self.workload.run(self.task)
        except ConformError as error:
            self.user_properties.append(("conform_problem", str(error)))
            if not isinstance(error, TaskError):
                self.user_properties.append(("conform_fatal", True))
            pytest.fail(str(error), pytrace=False)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            self.user_properties.append(
                ("conform_problem", f"{self.name} failed in the harness or its case file ({cause})")
            )
            raise

    def reportinfo(self) -> tuple[Path, None, str]:
        return self.path, None, self.name
