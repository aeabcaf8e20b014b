"""Draws a case: a sample of an operation, its form and sizes, what comes before it, and how each tensor lies."""

import ast
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod

import torch
from hypothesis import reject
from hypothesis import strategies as st

from harness import _weights as weights
from harness._families.base import Space
from harness._families.chance import happens, one_of
from harness._families.dtensor.case import PREFIX, REPLICATE, Call, Case, Operand, Placements
from harness._families.dtensor.library import FLOATS, Library
from harness._families.dtensor.opinfo import Sample
from harness._families.dtensor.oracle import Oracle
from harness._families.dtensor.placements import reductions_for, within
from harness._families.subject import Subject
from harness._program.nodes import Inapplicable

_MOST_CALLS = 4


def subjects(library: Library, space: Space, subject: Callable[[Case], Subject]) -> st.SearchStrategy[Subject]:
    @st.composite
    def drawn(draw: st.DrawFn) -> Subject:
        name = one_of(draw, tuple(space.wanted) or (space.op,)).removeprefix(PREFIX)
        for case in _Drawing(draw, library, space, name).cases():
            with suppress(Inapplicable):
                return subject(case)
        reject()

    return drawn()


def meshes(world_size: int) -> list[tuple[int, ...]]:
    """The flat one first."""
    return [(world_size,), *((n, world_size // n) for n in range(1, world_size + 1) if world_size % n == 0)]


class _Drawing:
    def __init__(self, draw: st.DrawFn, library: Library, space: Space, name: str) -> None:
        self._draw, self._library, self._space, self._name = draw, library, space, name
        flat, *others = meshes(space.world_size)
        true = tuple(mesh for mesh in others if 1 not in mesh)
        two_dims = happens(draw, weights.ORDINARY if true else weights.DEGENERATE)
        self._mesh = one_of(draw, true or tuple(others)) if two_dims else flat

    def cases(self) -> Iterator[Case]:
        """The boldest first: nothing says beforehand which sizes, forms and operands an operation takes."""
        draw, library = self._draw, self._library
        if not (dtypes := tuple(d for d in library.dtypes(self._name) if d in self._space.dtypes)):
            return
        dtype = one_of(draw, dtypes) if happens(draw, weights.DTENSOR_DTYPE) else dtypes[0]
        if not (samples := library.samples(self._name, dtype)):
            return
        sample = self._sample(samples)
        operands = [replace(x, dtype=dtype) if x.dtype == "float32" and dtype in FLOATS else x for x in sample.operands]
        free = self._name not in library.catalog.as_sampled
        grad = sample.differentiable and happens(draw, weights.ORDINARY)
        in_place = bool(sample.in_place) and happens(draw, weights.OTHER_FORM)
        out = sample.takes_out and not in_place and happens(draw, weights.OTHER_FORM / 2)
        code = sample.in_place if in_place else sample.code
        chained = free and self._space.earlier and happens(draw, weights.CHAINED)
        starts = [
            *([lambda: self._chained(code, operands)] if chained else ()),
            *([lambda: self._alone(code, self._resized(operands))] if free and happens(draw, weights.RESIZED) else ()),
            lambda: self._alone(code, operands),
        ]
        for case in filter(None, (start() for start in starts)):
            yield from self._with_out(case) if out else self._with_gradients(case, in_place) if grad else ()
            yield case

    def _sample(self, samples: Sequence[Sample]) -> Sample:
        """Many of OpInfo's are scalars or empty, which have next to nothing to shard."""
        roomy = [each for each in samples if max(prod(x.shape) for x in each.operands) > 1]
        chosen = samples if happens(self._draw, weights.DEGENERATE) else roomy or samples
        return chosen[one_of(self._draw, range(len(chosen)))]

    def _resized(self, operands: Sequence[Operand]) -> list[Operand]:
        """Equal lengths stay equal. OpInfo's own are mostly 5, 10 and 20, which few meshes divide."""
        ranks = self._space.world_size
        even = happens(self._draw, weights.ORDINARY)
        choices = (2 * ranks, ranks) if even else (2 * ranks, ranks, ranks + 1, max(1, ranks - 1), 2 * ranks + 1)
        lengths = sorted({length for each in operands for length in each.shape if length > 1})
        new = {old: one_of(self._draw, choices) for old in lengths if even or happens(self._draw, weights.ORDINARY)}
        return [each.with_lengths(new) for each in operands]

    def _alone(self, code: str, operands: Sequence[Operand]) -> Case:
        placed = self._placed(operands, self._untried(operands[0]))
        return Case(self._mesh, placed, (self._call(code, placed[0]),)).without_calls()

    def _chained(self, code: str, operands: Sequence[Operand]) -> Case | None:
        """With the result of a case that has passed as its first operand."""
        draw, first, earlier = self._draw, operands[0], self._space.earlier
        fitting = [each for each in earlier if _result(each) and len(each.case.calls) < _MOST_CALLS]
        alike = [each for each in fitting if len(_result(each)[0][0]) == len(first.shape)]
        if not (fitting := alike if alike or "Shard(" in code else fitting):  # such code counts on its dimensions
            return None
        before: Case = (chosen := fitting[one_of(draw, range(len(fitting)))]).case
        (shape, dtype), self._mesh = _result(chosen)[0], before.mesh

        def fitted(each: Operand) -> Operand:
            each = each.fitted(first.shape, shape)
            return replace(each, dtype=dtype) if each.is_float and dtype in FLOATS else each

        placed, known = self._placed([fitted(each) for each in operands]), len(before.operands)
        names = {f"x{at}": f"x{known + at}" for at in range(len(placed))} | {"x0": f"y{len(before.calls) - 1}"}
        call = self._call(code, replace(placed[0], placements=(REPLICATE,) * len(self._mesh))).renamed(names)
        plain = tuple(replace(each, grad=False) for each in before.operands)
        return Case(self._mesh, plain + placed, (*before.calls, call)).without_calls()

    def _call(self, code: str, first: Operand) -> Call:
        if not any(isinstance(node, ast.Name) and node.id == "to" for node in ast.walk(ast.parse(code))):
            return Call(PREFIX + self._name, code)
        kept = [each if each[0] == "P" and happens(self._draw, weights.RARE) else "" for each in first.placements]
        return Call(PREFIX + self._name, code, tuple(each or self._shard(len(first.shape)) for each in kept))

    def _with_out(self, case: Case) -> Iterator[Case]:
        with suppress(Inapplicable):
            result, last = Oracle(case).values.get("result"), case.calls[-1]
            if isinstance(result, torch.Tensor) and not result.is_complex() and last.code[-1] == ")":
                (out,) = self._placed([Operand(tuple(result.shape), "1", dtype=str(result.dtype).partition(".")[2])])
                call = replace(last, code=f"{last.code[:-1]}, out=x{len(case.operands)})")
                yield replace(case, operands=(*case.operands, out), calls=(*case.calls[:-1], call))

    def _with_gradients(self, case: Case, in_place: bool) -> Iterator[Case]:
        """Of all the floats, or of the first: a weight or a target often may not have one."""
        written = "x0" if in_place and len(case.calls) == 1 else ""  # a leaf may not be
        floats = [at for at, each in enumerate(case.operands) if each.is_float and f"x{at}" != written]
        incoming = self._placements(max(len(each.shape) for each in case.operands), "float32")
        for leaves in dict.fromkeys([tuple(floats), tuple(floats[:1])]) if floats else ():
            with_leaves = case.with_operands({at: replace(case.operands[at], grad=True) for at in leaves})
            yield replace(with_leaves, incoming=incoming)

    def _untried(self, operand: Operand) -> Placements:
        """A run has about a dozen cases for each operation, too few to meet every placement by chance."""
        if self._space.tried is None or len(self._mesh) > 1:
            return ()
        shards = [f"S{dim}" for dim in range(min(len(operand.shape), weights.DIMENSIONS_TRIED))]
        options = [*shards, *(f"P{reduction}" for reduction in reductions_for(operand.dtype))]
        untried = tuple(each for each in options if each not in self._space.tried.get(PREFIX + self._name, ()))
        return (one_of(self._draw, untried),) if untried and happens(self._draw, weights.UNTRIED) else ()

    def _placed(self, operands: Sequence[Operand], first: Placements = ()) -> tuple[Operand, ...]:
        """Later operands often lie as the first does: only then does DTensor leave them where they are."""
        placed: list[Operand] = []
        for each in operands:
            placements = first if first and not placed else self._placements(len(each.shape), each.dtype)
            if placed and happens(self._draw, weights.PLACED_ALIKE):
                allowed = {f"P{reduction}" for reduction in reductions_for(each.dtype)}
                alike = within(placed[0].placements, len(each.shape))
                placements = tuple(p if p[0] != "P" or p in allowed else REPLICATE for p in alike)
            placed.append(replace(each, placements=placements))
        return tuple(placed)

    def _placements(self, dims: int, dtype: str) -> Placements:
        draw, reductions = self._draw, tuple(reductions_for(dtype))
        partial = f"P{one_of(draw, reductions[:1] + reductions)}" if reductions else ""
        return tuple(partial if partial and happens(draw, weights.PARTIAL) else self._shard(dims) for _ in self._mesh)

    def _shard(self, dims: int) -> str:
        sharded = dims and not happens(self._draw, weights.REPLICATED)
        return f"S{one_of(self._draw, range(dims))}" if sharded else REPLICATE


def _result(subject: Subject) -> list[tuple[tuple[int, ...], str]]:
    """The shape and dtype of its result, if that is one tensor."""
    expected = subject.expected.at(0, 0).get("result")
    value = expected and expected.value
    return [(tuple(value.shape), str(value.dtype).partition(".")[2])] if isinstance(value, torch.Tensor) else []
