"""The first cases of an item: a plain one, changed in one respect at a time.

Drawn cases combine many options, so one loud fault or refusal can hide all else in them.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from harness._case import Call, Case, Option
from harness._draw.strategy import Space
from harness._render.builder import render_if_applicable
from harness._render.program import Program
from harness._traits import option_trait

_EVERY_LAYOUT_DIFFERS = (2, 3, 2, 2)
_OTHER_SHAPES = ((), (0, 2), (1, 3), (3, 1, 2), (35,), (70_001,))
_SURROUNDINGS = ("before", "after", "result", "result_view", "view_layout", "wait", "before_graph")  # left to chance


def survey(space: Space, seed: int, shared_with: Sequence[int] = ()) -> Iterator[Program]:
    """The items at the world sizes `shared_with` divide the cases, so that together they run each change once."""
    for case in _cases(space, seed):
        if not _runs_elsewhere(case, space, shared_with) and (program := render_if_applicable(case, space.catalog)):
            yield program


def refusal_survey(space: Space) -> Iterator[Program]:
    """The plain call in each dtype with each reduce op, and in each layout. All ranks are alike."""
    call = Call(space.op, _EVERY_LAYOUT_DIFFERS)
    for dtype in dict.fromkeys(space.dtypes):
        case = Case((call,), space.world_size, dtype)
        if plain := render_if_applicable(case, space.catalog):
            yield plain
            for name in ("reduce", *(("layout", "out_layout") if dtype == space.dtypes[0] else ())):
                for value in plain.offered[0].get(name, ())[1:]:
                    changed = case.with_call(0, replace(call, options={name: value}))
                    if program := render_if_applicable(changed, space.catalog):
                        yield program


def _runs_elsewhere(case: Case, space: Space, sizes: Sequence[int]) -> bool:
    if not sizes:
        return False
    # By content and not by position: world sizes offer different options, so their lists do not line up.
    digest = hashlib.sha256(repr((case.calls, case.dtype)).encode()).digest()
    moved = replace(case, world_size=sizes[digest[0] % len(sizes)])
    if moved == case:
        return False
    program = render_if_applicable(moved, space.catalog)
    return bool(program and program.case and program.case.calls == case.calls)


def _cases(space: Space, seed: int) -> Iterator[Case]:
    call = Call(space.op, _EVERY_LAYOUT_DIFFERS)
    options = {"values": "wide"} if space.runnable("values=wide") else {}
    plain = Case((call,), space.world_size, space.dtypes[0], options, seed % 1000)
    tried: set[tuple[str, Option]] = set()

    def with_each_new_option(case: Case) -> Iterator[Case]:
        program = render_if_applicable(case, space.catalog)
        for name, alternatives in program.offered[0].items() if program else ():
            for value in alternatives[1:] if name not in _SURROUNDINGS else ():
                if (name, value) not in tried and space.runnable(option_trait(name, value)):
                    tried.add((name, value))
                    yield case.with_call(0, replace(call, options={name: value}))

    yield from with_each_new_option(plain)
    yield from (plain.with_call(0, replace(call, shape=shape)) for shape in _OTHER_SHAPES)
    for dtype in dict.fromkeys(space.dtypes):
        yield replace(plain, dtype=dtype)
        yield from with_each_new_option(replace(plain, dtype=dtype))  # such as the bitwise reductions
