"""Cases checked per second on 2 ranks: a fresh torchrun for each, a bare loop in live workers, and the harness.

All three run the same program texts. Each has its own compile cache, in which only a warm-up case has been.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from harness._families.base import Family
from harness._families.collective.case import Call, Case
from harness._families.collective.family import Collectives
from harness._modes import EAGER, compile_arguments
from harness._program import prelude
from harness._program.nodes import Shape
from harness._session import lifecycle
from harness._session.engine import Engine
from harness._session.given import Given, run_given
from harness._session.plan import make_plan
from harness._settings import Options, shipped_cases
from harness._store.reader import StoredRun

BARE = Path(__file__).with_name("bare.py")
BASELINE_CASES = 2
SHAPES_PER_GRAPH = 200
NIGHTLY = "nightly profile, compiled"


@dataclass(frozen=True)
class Workload:
    name: str
    mode: str
    cases: Sequence[Given]  # the first is the warm-up
    target: int | None = None  # times the baseline
    against_floor: bool = False


def in_this_torch(function: str) -> bool:
    module, _, name = function.partition(".")
    return hasattr(getattr(prelude, module), name)


def workloads(family: Collectives) -> list[Workload]:
    """Each operation that Dynamo traces, with a pointwise op on each side."""

    ops = [op for op in family.catalog.values() if op.traced and in_this_torch(op.function)]
    ops = [op for op in ops if "permute" not in op.name]  # that takes only vectors

    def cases(shapes: Sequence[Shape], **options: str) -> list[Case]:
        calls = (Call(op.name, shape, {"before": "add", "after": "scale"}) for shape in shapes for op in ops)
        return [family.subject(Case((call,), options=options)).case for call in calls]

    def stored(mode: str, plain: Sequence[Case], more: int = 0) -> list[Given]:
        listed = []
        for case in [Case((Call("funcol.all_reduce", (7,), {"after": "add"}),), options=plain[0].options), *plain]:
            subject = family.subject(case)
            listed.append(Given(family.name, subject.id, subject.spec, mode))
            others = family.variants(subject, resize="dynamic" in case.options)
            listed += [
                Given(family.name, p.id, p.spec, mode, reused=True) for p in islice(others, more * (len(listed) > 1))
            ]
        return listed

    grid = [(rows, columns) for rows in range(3, 10) for columns in range(10, 24)]
    return [
        Workload("eager", EAGER, stored(EAGER, cases(grid)), 500),
        Workload("aot_eager, static", "aot_eager", stored("aot_eager", cases(grid[:6])), 40, against_floor=True),
        Workload("inductor, static", "inductor", stored("inductor", cases(grid[:1])), against_floor=True),
        Workload(
            "inductor, dynamic shapes",
            "inductor",
            stored("inductor", cases([(3, 5)], dynamic="dynamic"), SHAPES_PER_GRAPH - 1),
            300,
        ),
        Workload("new data through a graph", "aot_eager", stored("aot_eager", cases(grid[:1])[:3], 300)),
    ]


def bare(cases: Sequence[Given], family: Family[Any], folder: Path) -> tuple[float, float]:
    """Seconds for the whole torchrun, and for the loop after its first case."""
    programs = [family.subject(family.load(case.spec)).source for case in cases]
    work = {
        "programs": [(program.text, case.reused) for program, case in zip(programs, cases, strict=True)],
        "compile": compile_arguments(cases[0].mode, programs[0].dynamic, True, version("torch")),
    }
    folder.mkdir(exist_ok=True)
    (folder / "work.json").write_text(json.dumps(work))
    store = Path(tempfile.mkdtemp(dir=folder)) / "store"
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-conf=store_type=file", f"--rdzv-endpoint={store}", "--local-addr=127.0.0.1"]
    variables = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "TORCHINDUCTOR_CACHE_DIR": str(folder)}
    started = time.monotonic()
    done = subprocess.run([*command, BARE, folder / "work.json"], env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return time.monotonic() - started, float(done.stdout.splitlines()[-1])


def harness_seconds(load: Workload, family: Family[Any], folder: Path) -> float:
    """Building, the oracle, running, judging and storing."""
    os.environ["CONFORM_CACHE"] = str(folder / "cache")
    options = Options(python=sys.executable, world_sizes=[2], modes=[load.mode], out=tempfile.mkdtemp(dir=folder))
    plan = lifecycle.begin(make_plan(options))
    engine = Engine(plan, {family.name: family}, [], 0, print)
    try:
        run_given(load.cases[:1], False, engine)
        started = time.monotonic()
        run_given(load.cases[1:], False, engine)
        seconds = time.monotonic() - started
    finally:
        engine.executor.pool.close()
    verdicts = [result.verdict for result in StoredRun.open(plan.folder).results()]
    if verdicts != ["pass"] * len(load.cases):
        sys.exit(f"{load.name}: not every case passed, so the times would not compare")
    return seconds


def baseline_rate(load: Workload, family: Collectives, folder: Path) -> float:
    if load.mode == "inductor":
        bare(load.cases[:1], family, folder)  # the first compile on an empty cache is not counted
    graphs = [case for case in load.cases[1:] if not case.reused][:BASELINE_CASES]
    return len(graphs) / sum(bare([case], family, folder)[0] for case in graphs)


def print_nightly(budget: str, baseline: float, folder: Path) -> None:
    """Only cases that count: valid, not empty, and with their values compared in a compiled mode."""
    flags = ["--profile=nightly", f"--budget={budget}", "--world-sizes=2", "--seed=1", f"--out={folder / 'nightly'}"]
    flags.append("--families=collective")  # whose cases are like the baseline's
    command = [sys.executable, "-m", "harness", "run", *flags, f"--python={sys.executable}"]
    subprocess.run(command, stdout=subprocess.DEVNULL, env={**os.environ, "CONFORM_CACHE": str(folder / "cache")})
    stored = StoredRun.open(folder / "nightly")
    compiled = {
        (result.case, result.mode): result.reused
        for result in stored.results()
        if result.mode != EAGER and result.reused != "data" and result.counts
    }
    count, shapes = len(compiled), sum(map(bool, compiled.values()))
    rate = count / stored.run.seconds
    result = f"{rate / baseline:.0f} x the baseline (target 50); {count - shapes} graphs, and {shapes} other shapes"
    print(f"{NIGHTLY:<26}{count:>6}{baseline:>10.3f}{'':>9}{rate:>9.2f}  {result}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="rows whose name has this in it")
    parser.add_argument("--budget", default="5m", help="of the nightly-profile run")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    family, baselines = Collectives(shipped_cases()), dict[str, float]()
    print(f"{'cases per second':<26}{'cases':>6}{'baseline':>10}{'floor':>9}{'harness':>9}  result")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        loads = workloads(family)
        for load in (load for load in loads if arguments.only in load.name):
            count = len(load.cases) - 1
            baseline = baseline_rate(load, family, folder / "baseline")
            baselines.setdefault(load.mode, baseline)
            floor = count / bare(load.cases, family, folder / "floor")[1]
            rate = count / harness_seconds(load, family, folder)
            results = [f"{rate / baseline:.0f} x the baseline" + f" (target {load.target})" * bool(load.target)]
            results.append(f"{rate / floor:.0%} of the floor" + " (target 85%)" * load.against_floor)
            print(f"{load.name:<26}{count:>6}{baseline:>10.3f}{floor:>9.2f}{rate:>9.2f}  {'; '.join(results)}")
        if arguments.only in NIGHTLY:
            static = next(load for load in loads if load.mode == "inductor")
            baseline = baselines.get("inductor") or baseline_rate(static, family, folder / "baseline")
            print_nightly(arguments.budget, baseline, folder)


if __name__ == "__main__":
    main()
