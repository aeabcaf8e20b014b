"""Collection: each task is a pytest item, and running it is running the task."""

import gc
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
from harness._session.bench import Bench
from harness._session.search import search
from harness._session.shares import TRACED_WEIGHT, Allowance, quick_counts
from harness._session.tasks import Task, list_tasks
from harness._session.terminal import Terminal
from harness._settings import Plan
from harness._triage.known import load_known

ANCHOR = Path(__file__).resolve().with_name("pytest.ini")
_PRUNING_SECONDS = 300
_REPORT_SECONDS = 2  # kept back from the budget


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
            search(bench, task.op, task.world_size, self._companions, self._allowance(task, bench))
        if new := [f"{name}: {bench.new_findings[name]}" for name in sorted(bench.hit) if name in bench.new_findings]:
            pytest.fail("\n".join(new), pytrace=False)

    def _allowance(self, task: Task, bench: Bench) -> Allowance:
        plan = self.plan

        def within_reach(tasks: Sequence[Task]) -> list[Task]:
            return [each for each in tasks if each is task or each.op not in bench.out_of_reach]

        if plan.budget is None:
            searches = within_reach(self._searches)
            traced = [self.catalog[each.op].traced for each in searches]
            return Allowance(quick_counts(plan.modes, traced, searches.index(task), bench.backend.pace))
        # A share of what is left, so that time lost to shrinking is made up evenly.
        weights = self._weights(within_reach(self._mine[self._mine.index(task) :]))
        left = plan.started + plan.budget - _REPORT_SECONDS - time.time()
        share = left * min(1.0, plan.jobs * weights[0] / sum(weights))
        # Later items will need triage too, and keep at least half of their time.
        searching = 1 - min(0.3, bench.clock.triage_seconds / (time.time() - plan.started)) * (1 - share / max(left, 1))
        return Allowance(seconds=share * searching, deadline=time.time() + (share + left) / 2)

    def _weights(self, tasks: Sequence[Task]) -> list[float]:
        return [TRACED_WEIGHT if self.catalog[task.op].traced else 1.0 for task in tasks]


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
