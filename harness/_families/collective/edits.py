"""Simpler cases, by editing the record. Named options let a shrink end at the same case from different starts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

from harness._families.collective.build import Built
from harness._families.collective.case import PLAIN_DTYPE, PLAIN_SHAPE, Case
from harness._families.collective.options import LAYOUT, ODD_LAYOUT, SOURCE, VIEW_LAYOUT
from harness._program.nodes import Shape
from harness._program.traits import shape_traits

_SIMPLER_DTYPE = {"complex128": "complex64", "float16": "bfloat16", "float8_e5m2": "float8_e4m3fn"} | dict.fromkeys(
    ("int32", "int16", "int8", "uint8", "bool"), "int64"
)


def removals(case: Case) -> Iterator[Case]:
    calls, several = case.calls, len(case.calls) > 1
    if several:
        yield from (replace(case, calls=(call,)) for call in reversed(calls))
        yield from (replace(case, calls=calls[:at] + calls[at + 1 :]) for at in range(len(calls)))
        # An earlier result, used on one rank, may matter only for being contiguous.
        if str(calls[-1].options.get(SOURCE.name)).startswith("odd_"):
            yield replace(case, calls=calls[-1:]).with_options(0, {SOURCE.name: None, ODD_LAYOUT.name: "contiguous"})
    yield replace(case, options={}, world_size=2, dtype=PLAIN_DTYPE, seed=0)
    yield from (replace(case, world_size=size) for size in (2, min(case.world_size, 3), min(case.world_size, 4)))
    yield replace(case, dtype=PLAIN_DTYPE)
    yield from (without(case, [name]) for name in option_names(case))
    yield from (case.with_options(at, {name: None}) for at, c in enumerate(calls) for name in c.options if several)
    yield replace(case, seed=0)
    # Calls that share a shape often have to keep sharing it.
    for old in dict.fromkeys(case.shapes):
        yield from (case.with_shapes([new if s == old else s for s in case.shapes]) for new in _smaller_shapes(old))


def substitutions(built: Built) -> Iterator[Case]:
    case = built.case
    yield replace(case, dtype=_SIMPLER_DTYPE.get(case.dtype, case.dtype))
    for at, choices in built.choices.items():
        for name, value in sorted(choices.taken.items()):
            if name in (ODD_LAYOUT.name, VIEW_LAYOUT.name):
                yield case.with_options(at, {name: None, LAYOUT.name: value})
            if name == LAYOUT.name and ODD_LAYOUT.name in choices.taken:
                yield case.with_options(at, {name: None, ODD_LAYOUT.name: value})
            values = choices.offered[name].values
            yield from (case.with_options(at, {name: other}) for other in values[1 : values.index(value)][:3])


def option_names(case: Case) -> list[str]:
    return list(dict.fromkeys([*case.options, *(name for call in case.calls for name in call.options)]))


def without(case: Case, names: Sequence[str]) -> Case:
    """These options, of the case and of every call."""
    for at in (*range(len(case.calls)), None):
        case = case.with_options(at, dict.fromkeys(names))
    return case


def _smaller_shapes(shape: Shape) -> list[Shape]:
    """Never into an edge case that the shape did not have: that would be another fault."""

    def edges(candidate: Shape) -> set[str]:
        return shape_traits(candidate) & {"scalar", "empty", "unit_dim"}

    def weight(candidate: Shape) -> tuple[object, ...]:
        return len(edges(candidate)), len(candidate), sum(size < 2 for size in candidate), prod(candidate), candidate

    candidates = [PLAIN_SHAPE, (2, 2), (1,), (0,), (1, 2), (2, 1), tuple(min(size, 2) for size in shape)]
    for at, size in enumerate(shape):
        candidates.append((*shape[:at], *shape[at + 1 :]))
        candidates += [(*shape[:at], smaller, *shape[at + 1 :]) for smaller in (2, 3, size // 8 + 1, size // 2 + 1)]
    simpler = {c for c in candidates if edges(c) <= edges(shape) and weight(c) < weight(shape)}
    return sorted(simpler, key=weight)
