"""The first cases of an item: a plain one, changed in one respect at a time.

Drawn cases combine many options, so one loud fault or refusal can hide all else in them.
"""

from collections.abc import Iterator
from dataclasses import replace

from harness._case import Call, Case
from harness._draw.strategy import Space
from harness._render.builder import render_if_applicable
from harness._render.program import Program
from harness._traits import option_trait

_EVERY_LAYOUT_DIFFERS = (2, 3, 2, 2)
_OTHER_SHAPES = ((), (0, 2), (1, 3), (3, 1, 2), (35,), (70_001,))
_SURROUNDINGS = ("before", "after", "result", "result_view", "view_layout", "wait", "before_graph")  # left to chance


def survey(space: Space, seed: int, part: tuple[int, int]) -> Iterator[Program]:
    """With `part` as (i, n), every n-th of them."""
    cases = list(_cases(space, seed))[part[0] :: part[1]]
    return filter(None, (render_if_applicable(case, space.catalog) for case in cases))


def _cases(space: Space, seed: int) -> Iterator[Case]:
    call = Call(space.op, _EVERY_LAYOUT_DIFFERS)
    options = {"values": "wide"} if space.runnable("values=wide") else {}
    plain = Case((call,), space.world_size, space.dtypes[0], options, seed % 1000)
    if program := render_if_applicable(plain, space.catalog):
        for name, alternatives in program.offered[0].items():
            for value in alternatives[1:] if name not in _SURROUNDINGS else ():
                if space.runnable(option_trait(name, value)):
                    yield plain.with_call(0, replace(call, options={name: value}))
    yield from (plain.with_call(0, replace(call, shape=shape)) for shape in _OTHER_SHAPES)
    yield from (replace(plain, dtype=dtype) for dtype in dict.fromkeys(space.dtypes))
