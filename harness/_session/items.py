"""Collection: each task is a pytest item, and running it is running the task."""

import math
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import pytest
import torch

from harness._cache import prune_compile_caches
from harness._errors import ConformError, TaskError
from harness._families.registry import FAMILIES
from harness._known.control import control_notices
from harness._known.entries import load_known
from harness._modes import EAGER
from harness._run.pool import Pool
from harness._search.scheduler import Scheduler, survey_refusals
from harness._search.shares import Item
from harness._session import lifecycle
from harness._session.asked import asked_of, check_spelling
from harness._session.engine import Engine
from harness._session.tasks import Task, list_tasks, listed_as, pooled
from harness._session.terminal import Terminal
from harness._settings import Plan
from harness._store.records import Note
from harness._weights import REFUSAL_SURVEY

_PRUNING_SECONDS = 300


class Workload:
    """The plugin of a process that collects and runs items. Making one checks every file that it reads."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._families = {name: family(Path(plan.cases)) for name, family in FAMILIES.items()}
        self._entries = load_known(Path(plan.known)) if plan.known else []
        self.tasks = list_tasks(plan, self._families, self._entries)
        check_spelling(plan, self.tasks, self._families, [entry.id for entry in self._entries])
        self._engine: Engine | None = None
        self._scheduler: Scheduler | None = None
        self._items: list[Item] = []
        self._own: list[Item] = []  # of this shard
        self._next_pruning = 0.0
        self._config_checked = False
        self._say: Callable[[str], None] = print

    def begin(self) -> Plan:
        """Makes the run folder. Only one process of a run does so."""
        notices = [*self.plan.notices, *control_notices(self.plan, self._entries)]
        return lifecycle.begin(replace(self.plan, notices=notices))

    def attach(self, plan: Plan, terminal: Terminal, pool: Pool | None = None) -> None:
        self.plan, self._say = plan, terminal.say
        torch.set_num_threads(1)  # the oracle's idle threads would spin on the workers' cores
        slot = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % plan.jobs
        self._engine = Engine(plan, self._families, self._entries, slot, terminal.say, pool)

    @pytest.hookimpl(wrapper=True)
    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> Any:
        others = yield
        if file_path.resolve() in {task.path for task in self.tasks}:
            return [TaskFile.from_parent(parent, path=file_path, name=listed_as(file_path), workload=self)]
        return others

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """Witnesses first, then by world size: a change of size costs new workers."""
        order = {task.name: at for at, task in enumerate(self.tasks)}
        items.sort(key=lambda item: order.get(item.name, -1))
        if self._engine:
            for asked in asked_of(self.plan, [item.task for item in items if isinstance(item, TaskItem)]):
                self._engine.journal.note(Note(kind="asked", data=asked))
        items[:] = self._with_pools(items)
        ours = [item for item in items if isinstance(item, TaskItem)]
        self._items = [item.task.work for item in ours if isinstance(item.task.work, Item)]
        if shard := self.plan.options.shard:
            dropped = {id(item) for at, item in enumerate(ours) if at % shard[1] != shard[0] - 1}
            items[:] = [item for item in items if id(item) not in dropped]
        self._own = [item.task.work for item in ours if item in items and isinstance(item.task.work, Item)]

    def _with_pools(self, items: list[pytest.Item]) -> Iterator[pytest.Item]:
        """Each pooled operation is an item only so that -k can select it."""
        pools = {
            (t.op, t.label.partition("+")[0]): t for t in pooled([i.task for i in items if isinstance(i, TaskItem)])
        }
        for item in items:
            if not (isinstance(item, TaskItem) and isinstance(item.task.work, Item) and item.task.work.target.pooled):
                yield item
            elif task := pools.get((item.task.op, item.task.label)):
                yield TaskItem.from_parent(cast(TaskFile, item.parent), name=task.name, task=task, workload=self)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Any:
        finished = yield
        if engine := self._engine:
            engine.checks.triage(self._say)
            engine.store_incidents()
        return finished

    def verdict_lines(self) -> list[str]:
        """Those that have not been told yet."""
        assert self._engine is not None
        lines, self._engine.checks.untold = self._engine.checks.untold, []
        return lines

    def pytest_unconfigure(self) -> None:
        if self._engine:
            self._engine.close()

    def run(self, task: Task) -> None:
        engine = self._engine
        assert engine is not None
        journal = engine.journal
        journal.hit.clear()
        journal.asked = task.asked
        if time.monotonic() >= self._next_pruning:
            prune_compile_caches()
            self._next_pruning = time.monotonic() + _PRUNING_SECONDS
        if not self._config_checked:
            engine.executor.check_config(self.plan.world_sizes[0])
            self._config_checked = True
        try:
            self._search(engine, task.work) if isinstance(task.work, Item) else task.work(engine)
        finally:
            engine.store_incidents()
        if new := [f"{name}: {journal.new_findings[name]}" for name in sorted(journal.hit & {*journal.new_findings})]:
            pytest.fail("\n".join(new), pytrace=False)

    def _search(self, engine: Engine, item: Item) -> None:
        engine.checks.triage(self._say)  # while the budget lasts
        engine.executor.pool.prepare(item.world_size)
        engine.executor.check_import(item.target.function, item.world_size)
        scheduler = self._scheduler = self._scheduler or self._start_search(engine)
        engine.executor.pool.prepare(item.world_size)  # before the clock for this item starts
        try:
            engine.run(scheduler.turns(item))
        finally:
            if item.target.traced and self.plan.modes != [EAGER] and item.target.op in scheduler.coverage:
                engine.journal.note(Note(kind="coverage", data=scheduler.coverage[item.target.op].reach()))

    def _start_search(self, engine: Engine) -> Scheduler:
        plan, backend = self.plan, engine.executor.backend
        scheduler = Scheduler(plan, backend, self._families, engine.foresight, engine.clock, self._items, self._own)
        if backend.costly_groups and EAGER in plan.modes:
            ops = list(dict.fromkeys((self._families[item.family], item.target) for item in self._items))
            # One for each backend: its fewest ranks past one, since a lone rank cannot send.
            by_backend = {backend.at(size).name: size for size in sorted(plan.world_sizes, key=lambda n: (n > 1, -n))}
            deadline = time.time() + REFUSAL_SURVEY * (plan.budget or plan.limit or math.inf)
            for size in by_backend.values():
                engine.run(survey_refusals(ops, size, backend, engine.foresight, deadline))
        return scheduler


class TaskFile(pytest.File):
    def __init__(self, *, workload: Workload, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.workload = workload

    def collect(self) -> Iterator[pytest.Item]:
        path = self.path.resolve()
        for task in self.workload.tasks:
            if task.path == path:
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
        finally:
            self.user_properties.append(("conform_verdicts", self.workload.verdict_lines()))

    def reportinfo(self) -> tuple[Path, None, str]:
        return self.path, None, self.name
