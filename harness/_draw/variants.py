"""Cases that one compiled function can serve: a drawn case with other data, or other sizes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from random import Random

from harness._case import Case
from harness._catalog import Collective
from harness._draw.shapes import other_sizes
from harness._render.builder import render_if_applicable
from harness._render.program import Program

_MOST_MISSES = 6  # in a row; then the program's source depends on what is varied


def variants(program: Program, catalog: Mapping[str, Collective], *, resize: bool) -> Iterator[Program]:
    """Distinct from each other, and always the same for one program."""
    assert program.case is not None
    random, seen, misses = Random(program.id), {_identity(program.case, resize)}, 0
    while misses < _MOST_MISSES:
        case = _vary(program.case, random, resize)
        misses += 1
        if _identity(case, resize) in seen:
            continue
        variant = render_if_applicable(case, catalog)
        if variant and variant.graph == program.graph and variant.id != program.id:
            seen.add(_identity(case, resize))
            misses = 0
            yield variant


def _identity(case: Case, resize: bool) -> object:
    return tuple(call.shape for call in case.calls) if resize else case.seed


def _vary(case: Case, random: Random, resize: bool) -> Case:
    options = {name: value for name, value in case.options.items() if name != "values"}
    # Arithmetic between collectives takes only plain values, so those programs would change.
    if "values" in case.options or not any({"before", "after"} & set(call.options) for call in case.calls):
        options |= {"values": "wide"} if random.random() < 0.6 else {}
    shapes = [call.shape for call in case.calls]
    shapes = other_sizes(shapes, case.world_size, random) if resize else shapes
    calls = tuple(replace(call, shape=shape) for call, shape in zip(case.calls, shapes, strict=True))
    return replace(case, calls=calls, options=options, seed=random.randrange(1000))
