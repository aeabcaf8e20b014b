"""Shrinks a failing case by editing its record.

Hypothesis's shrinker takes hundreds of runs, and here a run can cost a compile. Named options let this
one finish in a few dozen, and end at the same case from different starts, which gives findings stable ids.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from math import prod

from harness._case import PLAIN_DTYPE, Call, Case, Option, Shape
from harness._render.builder import call_traits
from harness._render.program import Program

# Renders a case, and gives its program if it still shows the fault.
StillFails = Callable[[Case], Program | None]

_PLAIN_SHAPE = (2,)
_SIMPLER_DTYPE = {"complex128": "complex64", "float16": "bfloat16", "float8_e5m2": "float8_e4m3fn"} | dict.fromkeys(
    ("int32", "int16", "int8", "uint8", "bool"), "int64"
)


def reduce(program: Program, still_fails: StillFails) -> Program:
    """Take out all that the fault does not need."""
    return _descend(program, still_fails, _removals)


def canonicalize(program: Program, still_fails: StillFails) -> Program:
    """Swap what remains for the simplest alternatives that fail too."""
    return _descend(program, still_fails, lambda current: (*_substitutions(current), *_removals(current)))


def with_options(case: Case, options: Mapping[str, Option], calls: Collection[int]) -> Case:
    for at in calls:
        case = _setter(at, {**options})(case)
    return case


def without_trigger(case: Case, trigger: Sequence[str], calls: Collection[int]) -> Case:
    """Changes these calls and the case's own options. `trigger` holds globs of option names, or `dtype`, `shape` or
    `world_size`."""
    for at, options in (*((at, case.calls[at].options) for at in calls), (len(case.calls), case.options)):
        case = _setter(at, {name: None for name in options if any(fnmatchcase(name, glob) for glob in trigger)})(case)
    for at in calls if "shape" in trigger else ():
        case = case.with_call(at, replace(case.calls[at], shape=_PLAIN_SHAPE))
    case = replace(case, dtype=PLAIN_DTYPE) if "dtype" in trigger else case
    return replace(case, world_size=2) if "world_size" in trigger else case


Edit = Callable[[Case], Case]


def _descend(program: Program, still_fails: StillFails, edits: Callable[[Program], Sequence[Edit]]) -> Program:
    visited = {program.id}
    while True:
        before = program
        for edit in edits(program):
            assert program.case is not None and before.case is not None
            candidate = edit(program.case)
            if candidate != program.case and (smaller := still_fails(candidate)) and smaller.id not in visited:
                visited.add(smaller.id)
                program = smaller
                if len(candidate.calls) != len(before.case.calls) or _shapes(candidate) != _shapes(before.case):
                    break  # the remaining edits were made for other calls or shapes
        if program is before:
            return program


def _shapes(case: Case) -> list[Shape]:
    return [call.shape for call in case.calls]


def _removals(program: Program) -> list[Edit]:
    case = program.case
    assert case is not None
    indices = range(len(case.calls))
    edits: list[Edit] = []
    if len(case.calls) > 1:
        keeps = [[at] for at in reversed(indices)] + [[i for i in indices if i != at] for at in indices]
        edits += [lambda c, keep=keep: replace(c, calls=tuple(c.calls[at] for at in keep)) for keep in keeps]
        # An earlier result, used on one rank, may matter only for being contiguous.
        if str(case.calls[-1].options.get("source")).startswith("odd_"):
            alone = _setter(0, {"source": None, "odd_layout": "contiguous"})
            edits.append(lambda c: alone(replace(c, calls=c.calls[-1:])))
    edits += [
        lambda c: replace(c, options={}, world_size=2, dtype=PLAIN_DTYPE, seed=0),
        lambda c: replace(c, world_size=2),
        lambda c: replace(c, world_size=min(c.world_size, 3)),
        lambda c: replace(c, world_size=min(c.world_size, 4)),
        lambda c: replace(c, dtype=PLAIN_DTYPE),
    ]
    names = dict.fromkeys([*case.options, *(name for call in case.calls for name in call.options)])
    edits += [lambda c, name=name: _without(c, name) for name in names]
    if len(case.calls) > 1:
        edits += [_setter(at, {name: None}) for at in indices for name in case.calls[at].options]
    edits.append(lambda c: replace(c, seed=0))
    # Calls that share a shape often have to keep sharing it.
    for shape in dict.fromkeys(_shapes(case)):
        edits += [_reshaper(shape, smaller) for smaller in _smaller_shapes(shape)]
    return edits


def _substitutions(program: Program) -> Iterator[Edit]:
    case = program.case
    assert case is not None
    if case.dtype in _SIMPLER_DTYPE:
        yield lambda c: replace(c, dtype=_SIMPLER_DTYPE.get(c.dtype, c.dtype))
    for at, (holder, offered) in enumerate(zip((*case.calls, case), program.offered, strict=True)):
        for name, value in holder.options.items():  # type: ignore[attr-defined]
            if name in ("odd_layout", "view_layout"):
                yield _setter(at, {name: None, "layout": value})
            if name == "layout" and "odd_layout" in holder.options:  # type: ignore[attr-defined]
                yield _setter(at, {name: None, "odd_layout": value})
            # Later alternatives first, so that the simplest one that fails is applied last.
            earlier = offered[name][1 : offered[name].index(value)]
            yield from (_setter(at, {name: other}) for other in reversed(earlier[:3]))


def _without(case: Case, name: str) -> Case:
    for at in range(len(case.calls) + 1):
        case = _setter(at, {name: None})(case)
    return case


def _setter(at: int, changes: dict[str, Option | None]) -> Edit:
    """Changes the options of call `at`, or of the case when `at` is past the last call. None removes one."""

    def edit(case: Case) -> Case:
        current = case.options if at == len(case.calls) else case.calls[at].options
        options = {name: value for name, value in {**current, **changes}.items() if value is not None}
        if at == len(case.calls):
            return replace(case, options=options)
        return case.with_call(at, replace(case.calls[at], options=options))

    return edit


def _reshaper(old: Shape, new: Shape) -> Edit:
    return lambda c: replace(c, calls=tuple(replace(k, shape=new) if k.shape == old else k for k in c.calls))


def _smaller_shapes(shape: Shape) -> list[Shape]:
    """Never into an edge case that the shape did not have: that would be another fault."""

    def edges(candidate: Shape) -> set[str]:
        return call_traits(Call("", candidate)) & {"scalar", "empty", "unit_dim"}

    def weight(candidate: Shape) -> tuple[object, ...]:
        return len(edges(candidate)), len(candidate), sum(size < 2 for size in candidate), prod(candidate), candidate

    candidates = [_PLAIN_SHAPE, (2, 2), (1,), (0,), (1, 2), (2, 1), tuple(min(size, 2) for size in shape)]
    for at, size in enumerate(shape):
        candidates.append((*shape[:at], *shape[at + 1 :]))
        candidates += [(*shape[:at], smaller, *shape[at + 1 :]) for smaller in (2, 3, size // 8 + 1, size // 2 + 1)]
    simpler = {c for c in candidates if edges(c) <= edges(shape) and weight(c) < weight(shape)}
    return sorted(simpler, key=weight)
