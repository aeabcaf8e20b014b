"""`conform run`, `check` and `replay`: thin fronts on pytest."""

import contextlib
import io
import os
import sys
from pathlib import Path

from harness._backends import make_backend
from harness._errors import ConformError
from harness._interrupt import catch_signals, ignore_signals
from harness._run.pool import Pool
from harness._session.plan import make_plan
from harness._session.terminal import Terminal
from harness._settings import Options, Plan


def run(options: Options) -> int:
    plan = make_plan(options)
    catch_signals()
    if plan.jobs > 1 or options.nnodes > 1:
        return _run(plan, None)
    pool = Pool(plan, make_backend(plan.device, plan.backend), 0, print)
    with contextlib.closing(pool):
        pool.start_early()
        return _run(plan, pool)


def _run(plan: Plan, pool: Pool | None) -> int:
    import pytest

    from harness._session.controller import Controller
    from harness._session.items import Workload
    from harness._session.tasks import ANCHOR

    options, workload, terminal = plan.options, Workload(plan), Terminal()
    targets = sorted({ANCHOR if task.path == ANCHOR else Path(plan.cases) for task in workload.tasks}) or [ANCHOR]
    arguments = _pytest_arguments(plan, targets, ANCHOR)
    # The caller's pytest settings and plugins must not change what runs.
    for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS", "PYTEST_XDIST_WORKER"):
        os.environ.pop(name, None)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    quiet = io.StringIO()
    if options.keyword:  # before there is a folder, so that a typo leaves none
        with contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
            if pytest.main([*arguments, "--collect-only"], plugins=[workload]) != pytest.ExitCode.OK:
                raise ConformError(
                    f"-k {options.keyword!r} selects nothing; use part of an operation's name, such as all_gather"
                )

    plan = workload.begin()
    terminal.header(plan)
    workload.attach(plan, terminal, pool)
    controller = Controller(plan, terminal, own_progress=True)
    parallel = ["-p", "xdist.plugin", "-n", str(plan.jobs), "--maxschedchunk=1"] if plan.jobs > 1 else []
    try:
        with contextlib.redirect_stdout(quiet):
            pytest.main([*arguments, *parallel], plugins=[workload, controller])
    except KeyboardInterrupt:
        controller.interrupted()
    ignore_signals()  # the report is moments away
    try:
        stored = controller.finish()
    finally:
        for problem in controller.problems:
            print(f"conform: {problem}", file=sys.stderr)
        if os.environ.get("CONFORM_DEBUG"):
            print(quiet.getvalue(), file=sys.stderr)
    for problem in stored.run.problems:
        if problem not in controller.problems:
            print(f"conform: {problem}", file=sys.stderr)
    terminal.summary(stored)
    assert stored.run.exit_code is not None
    return stored.run.exit_code


def _pytest_arguments(plan: Plan, targets: list[Path], configuration: Path) -> list[str]:
    root = configuration.parent if targets == [configuration] else plan.cases
    isolation = ["-c", str(configuration), f"--rootdir={root}", "--noconftest", "-p", "no:cacheprovider", "-s"]
    selection = ["-k", plan.options.keyword] if plan.options.keyword else []
    return [*map(str, targets), *isolation, "--assert=plain", "-p", "harness._cli.plugin", "--conform=-", *selection]
