"""Cases that one compiled function can serve: a drawn case with other data, or other sizes."""

from dataclasses import replace
from math import prod
from random import Random

from harness._families.collective import options
from harness._families.collective.case import Case
from harness._families.collective.strategy import MOST_ELEMENTS
from harness._weights import ORDINARY


def vary(case: Case, random: Random, resize: bool) -> Case:
    # Arithmetic between calls takes only plain values, so those programs would change.
    has_steps = any({options.BEFORE.name, options.AFTER.name} & set(call.options) for call in case.calls)
    wide = (options.VALUES.name in case.options or not has_steps) and random.random() < ORDINARY
    case = case.with_options(None, {options.VALUES.name: "wide" if wide else None})
    return replace(_resized(case, random) if resize else case, seed=random.randrange(1000))


def _resized(case: Case, random: Random) -> Case:
    """Sizes that were equal stay equal, and 0 and 1 stay: a graph for dynamic shapes assumes both."""
    old = sorted({size for shape in case.shapes for size in shape if size > 1})
    most = max(sum(size > 1 for size in shape) for shape in case.shapes)
    top = max(len(old) + 3, {1: 140, 2: 40, 3: 12}.get(most, 7))
    new = dict(zip(old, random.sample(range(2, top + 1), len(old)), strict=True))
    resized = [tuple(new.get(size, size) for size in shape) for shape in case.shapes]
    return case.with_shapes(resized) if max(map(prod, resized)) * case.world_size**2 <= MOST_ELEMENTS else case
