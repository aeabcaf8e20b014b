"""Throughput on drawn programs, on 2 ranks: collectives in newly compiled graphs, and cases on DTensors.

Only programs that pass are timed, and all three ways of `throughput.py` run the same ones. Drawing is not timed.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from throughput import Workload, bare, baseline_rate, harness_seconds, in_this_torch, workloads

from harness._backends import make_backend
from harness._families.base import Family
from harness._families.collective.family import Collectives
from harness._families.dataflow.family import Dataflow
from harness._families.dtensor.family import DTensors
from harness._families.subject import Subject
from harness._modes import EAGER
from harness._run.pool import Pool
from harness._search.draws import space_on, stream
from harness._session.given import Given
from harness._session.plan import make_plan
from harness._settings import Options, shipped_cases
from harness._trials.executor import Executor

GRAPHS = 8
BACKEND = make_backend("cpu", None)


def long_programs(family: Dataflow) -> Iterator[Subject]:
    """With torch's default passes and static sizes, as the baseline's cases are."""
    space = replace(space_on(BACKEND, family.name, 2), has_function=in_this_torch)
    return (each for each in stream(family.cases(space), "bench") if "dynamic" not in each.case.options)


def one_of_each_operation(family: DTensors) -> Iterator[Subject]:
    for op in family.targets:
        yield from islice(stream(family.cases(space_on(BACKEND, op, 2)), "bench"), 1)


def passing(subjects: Iterable[Subject], mode: str, folder: Path) -> Generator[Subject, None, None]:
    """On a compile cache of its own."""
    os.environ["CONFORM_CACHE"] = str(folder / "sieve")
    plan = make_plan(Options(python=sys.executable, world_sizes=[2], modes=[mode]))
    with closing(Pool(plan, BACKEND, 0, print)) as pool:
        executor = Executor(pool, BACKEND, plan)
        yield from (each for each in subjects if executor.trial(each, mode, rigour="hasty").verdict == "pass")


def rates(subjects: list[Subject], count: int, mode: str, family: Family[Any], folder: Path) -> tuple[float, float]:
    """Of the bare loop and of the harness. The first subject is the warm-up."""
    load = Workload(family.name, mode, [Given(family.name, each.id, each.spec, mode) for each in subjects])
    return count / bare(load.cases, family, folder / "floor")[1], count / harness_seconds(load, family, folder)


def print_new_graphs(mode: str, folder: Path) -> None:
    family, plain = Dataflow(shipped_cases()), Collectives(shipped_cases())
    with closing(passing(long_programs(family), mode, folder)) as found:
        subjects = list(islice(found, GRAPHS + 1))
    count = sum(len(each.expected.ops) for each in subjects[1:])
    baseline = baseline_rate(next(load for load in workloads(plain) if load.mode == mode), plain, folder / "baseline")
    floor, rate = rates(subjects, count, mode, family, folder)
    result = (
        f"{rate / baseline:.0f} x the baseline{' (target 100)' * (mode == 'inductor')}; {rate / floor:.0%} of the floor"
    )
    print(f"{'collectives, ' + mode:<26}{count:>6}{baseline:>10.3f}{floor:>9.2f}{rate:>9.2f}  {result}")


def print_dtensors(folder: Path) -> None:
    family = DTensors(shipped_cases())
    subjects = list(passing(one_of_each_operation(family), EAGER, folder))
    floor, rate = rates(subjects, count := len(subjects) - 1, EAGER, family, folder)
    result = f"{rate / floor:.0%} of the floor (target 60%)"
    print(f"{'DTensor cases':<26}{count:>6}{'':>10}{floor:>9.2f}{rate:>9.2f}  {result}")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    print(f"{'per second':<26}{'count':>6}{'baseline':>10}{'floor':>9}{'harness':>9}  result")
    with tempfile.TemporaryDirectory() as name:
        for mode in ("aot_eager", "inductor"):
            print_new_graphs(mode, Path(name))
        print_dtensors(Path(name))


if __name__ == "__main__":
    main()
