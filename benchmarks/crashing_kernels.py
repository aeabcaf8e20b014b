"""Names the operations whose plain kernels crash on arguments that the search or the shrinker can make.

The oracle runs in the driver, so each belongs in `as_sampled` of cases/dtensor.toml. Run this when the driver's torch
changes. It exits 1 if it finds one.
"""

import multiprocessing
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from random import Random

import torch

from harness._families.dtensor import edits
from harness._families.dtensor.case import PREFIX, REPLICATE, Call, Case
from harness._families.dtensor.catalog import load_catalog
from harness._families.dtensor.library import Library
from harness._families.dtensor.opinfo import Sample
from harness._families.dtensor.oracle import Oracle
from harness._program.nodes import Inapplicable

_CASES, _SECONDS = 1_000, 120  # for each operation
_SHAPES = ((), (0,), (1,), (3,), (2, 3), (0, 2), (2, 0), (2, 3, 4), (2, 0, 2), (2, 2, 2, 2))


def _start(name: str, sample: Sample, random: Random) -> Case:
    """A sample as it is, or with a first operand of any shape, as in a chain."""
    first = sample.operands[0].shape
    shape = random.choice(_SHAPES) if random.random() < 0.5 else first
    grad = sample.differentiable and random.random() < 0.5
    operands = [x.fitted(first, shape) for x in sample.operands]
    placed = tuple(replace(x, placements=(REPLICATE,), grad=grad and x.is_float) for x in operands)
    return Case((2,), placed, (Call(PREFIX + name, sample.code),), (REPLICATE,) * any(x.grad for x in placed))


def _walk(name: str, samples: list[Sample], latest: Path) -> Iterator[None]:
    """Each walk shrinks a start, by any edit that one process takes."""
    random = Random(name)
    while True:
        candidates = [_start(name, random.choice(samples), random)]
        while candidates:
            case = candidates.pop(random.randrange(len(candidates)))
            latest.write_text(f"{case.calls[0].code} on {[each.shape for each in case.operands]}")
            yield
            with suppress(Inapplicable):
                Oracle(case)
                simpler = [*edits.smaller(case, resize=True), *edits.plainer(case, resize=True)]
                candidates = [each for each in simpler if each != case]


def _try(name: str, samples: list[Sample], latest: Path) -> None:
    for _ in islice(_walk(name, samples, latest), _CASES):
        pass


def main(folder: Path) -> int:
    torch.set_num_threads(1)  # a fork has none of its parent's threads
    catalog = load_catalog(Path("cases"))
    assert catalog
    library, latest, crashed = Library(catalog), folder / "latest", False
    for name in sys.argv[1:] or [each for each in library.names if each not in catalog.as_sampled]:
        if samples := [each for dtype in library.dtypes(name)[:1] for each in library.samples(name, dtype)]:
            child = multiprocessing.get_context("fork").Process(target=_try, args=(name, samples, latest))
            child.start()
            child.join(_SECONDS)
            child.kill()
            child.join()
            if child.exitcode:
                crashed = True
                print(f"{name}: exit {child.exitcode} in {latest.read_text()}", flush=True)
    return int(crashed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
