"""The plugin of the process that owns the run folder: progress, problems, and the report at the end."""

import contextlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import psutil
import pytest

from harness._errors import ConformError
from harness._interrupt import stop_if_interrupted
from harness._session import lifecycle
from harness._session.terminal import Terminal
from harness._settings import Plan
from harness._store import writer
from harness._store.reader import StoredRun
from harness._store.records import Note, Status


class Controller:
    def __init__(self, plan: Plan, terminal: Terminal, *, own_progress: bool) -> None:
        self.plan = plan
        self.problems: list[str] = []
        self.stored: StoredRun | None = None
        self._terminal, self._own_progress = terminal, own_progress
        self._status: Status = "complete"
        self._selected: int | None = None
        self._finished = 0
        self._xdist_workers: list[psutil.Process] = []
        self._session: pytest.Session | None = None

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["conform_plan"] = json.dumps(asdict(self.plan))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodeready(self, node: Any) -> None:
        with contextlib.suppress(KeyError, psutil.Error):
            if node.gateway.spec.popen:
                self._xdist_workers.append(psutil.Process(node.gateway._rinfo().pid))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._start(len(ids))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._start(len(session.items))

    def _start(self, total: int) -> None:
        self._selected = total
        if self._own_progress:
            self._terminal.start(total)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when not in ("call", "???"):  # xdist marks the item of a dead worker with ???
            return
        stop_if_interrupted()
        self._finished += 1
        properties = dict(report.user_properties)
        for line in cast(list[str], properties.get("conform_verdicts", [])):
            self._terminal.say(line)
        if report.when != "call":
            self.problem(f"a pytest worker died in {report.nodeid}")
        if "conform_problem" in properties:
            self.problem(str(properties["conform_problem"]))
        if "conform_fatal" in properties and self._session:
            self._status = "failed"
            distributed = self._session.config.pluginmanager.get_plugin("dsession")
            (distributed or self._session).shouldstop = "the run cannot go on"
        if self._own_progress:
            self._terminal.advance(report.nodeid.rpartition("::")[2])

    def pytest_keyboard_interrupt(self) -> None:
        self.interrupted()
        # xdist would wait for its workers to finish their items. Each takes its torchrun with it.
        for process in self._xdist_workers:
            with contextlib.suppress(psutil.Error):
                process.kill()

    def interrupted(self) -> None:
        self._status = "interrupted" if self._status == "complete" else self._status

    def pytest_internalerror(self, excrepr: object) -> None:
        self._status = "failed"
        self.problem(f"pytest failed: {str(excrepr).splitlines()[-1]}")

    def problem(self, text: str) -> None:
        if text not in self.problems:
            self.problems.append(text)
            with contextlib.suppress(ConformError):  # the problem may be that the disk is full
                writer.append(Path(self.plan.folder), writer.NOTES, Note(kind="problem", text=text))

    def finish(self) -> StoredRun:
        self._terminal.stop()
        if self._status == "complete" and not self._selected:
            self._status = "failed"
            self.problem("nothing was selected; give -k part of an operation's name, such as all_gather")
        elif self._status == "complete" and self._finished < (self._selected or 0):
            self._status = "interrupted"  # by -x, say
        self.stored = lifecycle.finish(self.plan, self._status)
        return self.stored
