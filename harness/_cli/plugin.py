"""The pytest plugin. It wakes only for a run of case files, so other pytest runs never notice it."""

import json
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from harness._errors import ConformError

if TYPE_CHECKING:
    from harness._session.controller import Controller

_CONTROLLER: "pytest.StashKey[Controller]" = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--conform", default="", metavar="FLAGS", help='flags of `conform run`, as in --conform="--strict"'
    )


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):
        if "conform_plan" in config.workerinput:
            _configure_worker(config, config.workerinput["conform_plan"])
    elif config.getoption("conform") != "-" and not config.option.help:  # `conform` brings its own plan
        try:
            _configure_from_flags(config)
        except ConformError as error:
            raise pytest.UsageError(str(error)) from None


def _configure_worker(config: pytest.Config, plan_json: str) -> None:
    from harness._session.items import Workload
    from harness._session.terminal import Terminal
    from harness._settings import Plan

    plan = Plan.from_json(json.loads(plan_json))
    workload = Workload(plan)
    workload.attach(plan, Terminal(sys.stderr))  # xdist discards a worker's standard output
    config.pluginmanager.register(workload)


def _configure_from_flags(config: pytest.Config) -> None:
    from harness._cli.options import parse_run_flags
    from harness._session import lifecycle
    from harness._settings import shipped_cases

    options = parse_run_flags(shlex.split(config.getoption("conform")))
    cases = Path(options.cases).resolve() if options.cases else shipped_cases()
    if not any(lifecycle.is_inside(argument, cases) for argument in config.args):
        return
    if options.keyword or options.jobs or options.cases_from:
        raise ConformError("give -k and -n to pytest itself, and --cases-from to `conform run`")

    from harness._session import controller
    from harness._session.items import Workload
    from harness._session.plan import make_plan
    from harness._session.terminal import Terminal

    jobs = len(getattr(config.option, "tx", None) or [None])
    plan = make_plan(replace(options, jobs=str(jobs), keyword=config.option.keyword or None))
    if plan.jobs < jobs:
        raise ConformError(f"there are devices for only {plan.jobs} parallel runs; use -n {plan.jobs}")
    workload, terminal = Workload(plan), Terminal()
    config.pluginmanager.register(workload)
    if not config.option.collectonly:
        plan = workload.begin()
        terminal.header(plan)
        workload.attach(plan, terminal)
        config.stash[_CONTROLLER] = controller.Controller(plan, terminal, own_progress=False)
        config.pluginmanager.register(config.stash[_CONTROLLER])


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    if controller := session.config.stash.get(_CONTROLLER, None):
        code = controller.finish().run.exit_code
        if session.exitstatus == pytest.ExitCode.OK and code:
            session.exitstatus = code


def pytest_terminal_summary(config: pytest.Config) -> None:
    from harness._session.terminal import Terminal

    if (controller := config.stash.get(_CONTROLLER, None)) and controller.stored:
        Terminal().summary(controller.stored)
