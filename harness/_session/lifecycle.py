"""The start and the end of a run: its folder, run.json, and the exit code."""

import time
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

from harness._run.probe import collect_env
from harness._settings import Plan
from harness._store import writer
from harness._store.reader import StoredRun
from harness._store.records import Run, Status


def begin(plan: Plan) -> Plan:
    options = plan.options
    folder = writer.create_run_folder(options.out)
    settings = {
        "profile": options.profile,
        "world_sizes": plan.world_sizes,
        "modes": plan.modes,
        "budget": plan.budget,
        "families": options.families,
        "passes": options.passes,
        "config": options.config,
        "keyword": options.keyword,
        "strict": options.strict,
        "fix": options.fix,
        "preload": plan.preload and plan.preload[1],
        "baseline": plan.baseline,
        "baseline_preload": plan.baseline_preload and plan.baseline_preload[1],
        "cases": plan.cases if options.cases else None,
        "known": plan.known if options.known else None,
        "shard": options.shard,
        "nnodes": options.nnodes,
    }
    started = datetime.fromtimestamp(plan.started, timezone.utc).isoformat(timespec="seconds")
    run = Run(seed=plan.seed, started=started, environment=plan.environment, settings=settings, notices=plan.notices)
    writer.write(folder / "run.json", run.model_dump_json(indent=2))
    return replace(plan, folder=str(folder))


def finish(plan: Plan, status: Status) -> StoredRun:
    from harness._report.build import build_report

    stored = StoredRun.open(plan.folder)
    stored.warnings.clear()
    stored.run.status = status
    stored.run.seconds = round(time.time() - plan.started, 1)
    _revise(stored)
    if status == "complete" and any(
        finding.state in ("new", "old") and finding.upstream for finding in stored.findings()
    ):
        writer.write(stored.folder / "collect_env.txt", collect_env(plan.python, plan.environment))
    build_report(stored)
    return stored


def _revise(stored: StoredRun) -> None:
    if revised := {(n.data["case"], n.data["mode"]): n.data for n in stored.notes() if n.kind == "revised"}:
        results = [each.model_copy(update=revised.get((each.case, each.mode))) for each in stored.results()]
        writer.write(stored.folder / writer.RESULTS, "".join(f"{each.model_dump_json()}\n" for each in results))


def is_inside(argument: str, folder: Path) -> bool:
    return Path(argument.partition("::")[0]).resolve().is_relative_to(folder)
