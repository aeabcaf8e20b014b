"""The first cases of an item: a plain one, changed in one respect at a time.

Drawn cases combine many options, so one loud fault or refusal can hide all else in them.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from harness._families.base import Space
from harness._families.collective import options
from harness._families.collective.build import Built, Catalog, build
from harness._families.collective.case import Call, Case
from harness._program.nodes import Inapplicable, Value
from harness._program.traits import option_trait

_EVERY_LAYOUT_DIFFERS = (2, 3, 2, 2)
_OTHER_SHAPES = ((), (0, 2), (1, 3), (3, 1, 2), (35,), (70_001,))


def survey(catalog: Catalog, space: Space, seed: int, shared_with: Sequence[int]) -> Iterator[Case]:
    wide = {options.VALUES.name: "wide"} if space.runnable("values=wide") else {}
    plain = Case((Call(space.op, _EVERY_LAYOUT_DIFFERS),), space.world_size, space.dtypes[0], wide, seed % 1000)
    tried: set[tuple[str, Value]] = set()

    def with_each_new_option(case: Case) -> Iterator[Case]:
        for name, value in _changes(catalog, case):
            left_to_chance = name in (*options.SURROUNDINGS, options.WAIT.name)
            if not left_to_chance and (name, value) not in tried and space.runnable(option_trait(name, value)):
                tried.add((name, value))
                yield case.with_options(0, {name: value})

    def changed() -> Iterator[Case]:
        yield from with_each_new_option(plain)
        yield from (plain.with_shapes([shape]) for shape in _OTHER_SHAPES)
        for case in (replace(plain, dtype=dtype) for dtype in dict.fromkeys(space.dtypes)):
            yield case
            yield from with_each_new_option(case)  # such as the bitwise reductions

    return (case for case in changed() if not _runs_elsewhere(catalog, case, shared_with))


def refusal_survey(catalog: Catalog, space: Space) -> Iterator[Case]:
    """The plain call in each dtype with each reduce op, and in each layout."""
    for at, dtype in enumerate(dict.fromkeys(space.dtypes)):
        plain = Case((Call(space.op, _EVERY_LAYOUT_DIFFERS),), space.world_size, dtype)
        varied = [option.name for option in (options.REDUCE, options.LAYOUT, options.OUT_LAYOUT)][: 1 if at else 3]
        yield plain
        yield from (plain.with_options(0, {name: value}) for name, value in _changes(catalog, plain) if name in varied)


def _built(catalog: Catalog, case: Case) -> Built | None:
    try:
        return build(case, catalog)
    except Inapplicable:
        return None


def _changes(catalog: Catalog, case: Case) -> list[tuple[str, Value]]:
    offered = built.choices[0].offered.values() if (built := _built(catalog, case)) else ()
    return [(option.name, value) for option in offered for value in option.values[1:]]


def _runs_elsewhere(catalog: Catalog, case: Case, sizes: Sequence[int]) -> bool:
    # By content and not by position: world sizes offer different options, so their lists do not line up.
    digest = hashlib.sha256(repr((case.calls, case.dtype)).encode()).digest()
    moved = replace(case, world_size=sizes[digest[0] % len(sizes)]) if sizes else case
    return moved != case and (built := _built(catalog, moved)) is not None and built.case.calls == case.calls
