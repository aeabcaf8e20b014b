"""Simpler cases: fewer calls and arguments, plainer placements, smaller shapes."""

import ast
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import prod

import torch

from harness._families.dtensor.case import REPLICATE, Case, Operand, Placements
from harness._families.dtensor.opinfo import operand_of
from harness._families.dtensor.oracle import Oracle
from harness._families.dtensor.placements import shard_dim, within
from harness._families.dtensor.writer import moves_tensors
from harness._program.nodes import Inapplicable


def smaller(case: Case, *, resize: bool) -> Iterator[Case]:
    yield replace(_each_operand(case, lambda each: replace(each, grad=False)), incoming=())
    yield from _fewer_calls(case)
    yield from _smaller_meshes(case)
    yield from _plainer_placements(case, lambda placement: [REPLICATE])
    yield in_float32(case)
    for at, each in enumerate(case.operands):
        if each.grad and sum(other.grad for other in case.operands) > 1:
            yield case.with_operands({at: replace(each, grad=False)})
    if resize:
        yield from _fewer_arguments(case)
        yield from _smaller_shapes(case)


def plainer(case: Case, *, resize: bool) -> Iterator[Case]:
    yield _each_operand(case, lambda each: replace(each, placements=_swapped(each.placements, "P", "Psum")))
    yield from _plainer_placements(case, lambda placement: ["S0"] if placement != REPLICATE else [])
    if resize:
        yield _each_operand(case, _counting)


def in_float32(case: Case) -> Case:
    return _each_operand(case, lambda each: replace(each, dtype="float32") if each.is_float else each)


def _each_operand(case: Case, change: Callable[[Operand], Operand]) -> Case:
    return replace(case, operands=tuple(map(change, case.operands)))


def _swapped(placements: Placements, kind: str, new: str) -> Placements:
    return tuple(new if each[0] == kind else each for each in placements)


def _counting(operand: Operand) -> Operand:
    values = " ".join(str(at + 0.5) for at in range(min(max(1, prod(operand.shape)), 17)))
    return replace(operand, values=values) if operand.is_float else operand


def _fewer_calls(case: Case) -> Iterator[Case]:
    """The first calls give way to their result, as an operand that lies in any of the ways that it may have lain."""
    for at in reversed(range(len(case.calls) - 1)):
        with suppress(Inapplicable):
            result = Oracle(replace(case, calls=case.calls[: at + 1], incoming=())).values.get("result")
            if isinstance(result, torch.Tensor) and not result.is_complex():
                stand_in = replace(operand_of(result), grad=bool(case.incoming) and result.is_floating_point())
                calls = tuple(call.renamed({f"y{at}": f"x{len(case.operands)}"}) for call in case.calls)
                for placement in (REPLICATE, *(f"S{dim}" for dim in range(result.dim())), "Psum", "Pavg", "Pmax"):
                    operands = (*case.operands, replace(stand_in, placements=(placement,) * len(case.mesh)))
                    yield replace(case, operands=operands, calls=calls).without_calls(range(at + 1))
    for at, call in enumerate(case.calls[:-1]):
        calls = tuple(each.renamed({f"y{at}": call.names[0]}) for each in case.calls)
        yield replace(case, calls=calls).without_calls({at})
    if len(case.calls) > 1:
        yield case.without_calls({len(case.calls) - 1})


def _smaller_meshes(case: Case) -> Iterator[Case]:
    for dim in range(len(case.mesh)) if len(case.mesh) > 1 else ():
        own = slice(dim, dim + 1)
        calls = tuple(replace(call, to=call.to[own]) for call in case.calls)
        operands = tuple(replace(each, placements=each.placements[own]) for each in case.operands)
        yield from (Case((ranks,), operands, calls, case.incoming[own]) for ranks in {max(2, case.mesh[dim])})
    if len(case.mesh) == 1:
        yield from (replace(case, mesh=(ranks,)) for ranks in range(2, min(case.world_size, 4)))


def _plainer_placements(case: Case, options: Callable[[str], list[str]]) -> Iterator[Case]:
    def changed(placements: Placements) -> Iterator[Placements]:
        for dim, placement in enumerate(placements):
            yield from ((*placements[:dim], new, *placements[dim + 1 :]) for new in options(placement))

    yield from (replace(case, incoming=new) for new in changed(case.incoming))
    for at, each in enumerate(case.operands):
        for new in changed(each.placements):
            yield case.with_operands({at: replace(each, placements=within(new, len(each.shape)))})
    for at, call in enumerate(case.calls):
        for new in changed(call.to):
            yield replace(case, calls=(*case.calls[:at], replace(call, to=new), *case.calls[at + 1 :]))


def _fewer_arguments(case: Case) -> Iterator[Case]:
    for at, call in enumerate(case.calls):
        body = ast.parse(call.code).body
        node = body[0].value if len(body) == 1 and isinstance(body[0], ast.Expr) else None
        if isinstance(node, ast.Call) and not moves_tensors(call):
            options = [(node.args, [each for each in node.keywords if each is not gone]) for gone in node.keywords]
            for arguments, keywords in [*options, (node.args[:-1], node.keywords)]:
                new = replace(call, code=ast.unparse(ast.Call(node.func, arguments, keywords)))
                if new.names[:1] == call.names[:1]:
                    yield replace(case, calls=(*case.calls[:at], new, *case.calls[at + 1 :])).without_calls()


def _smaller_shapes(case: Case) -> Iterator[Case]:
    """A dimension goes from every operand of the most dimensions, or a length shrinks wherever it stands."""
    most = max(len(each.shape) for each in case.operands)
    for dim in range(most):
        yield _each_operand(case, lambda each, dim=dim: _without_dim(each, dim) if len(each.shape) == most else each)  # type: ignore[misc]
    lengths = sorted({length for each in case.operands for length in each.shape}, reverse=True)
    ranks = case.world_size
    for old in lengths:
        for new in sorted(
            {n for n in (2, ranks, ranks + 1, 2 * ranks, 2 * ranks + 1, 1) if n < old}, key=lambda n: n == 1
        ):
            yield _each_operand(case, partial(Operand.with_lengths, new={old: new}))


def _without_dim(operand: Operand, gone: int) -> Operand:
    def moved(placement: str) -> str:
        dim = shard_dim(placement)
        return placement if dim is None or dim < gone else REPLICATE if dim == gone else f"S{dim - 1}"

    shape = operand.shape[:gone] + operand.shape[gone + 1 :]
    return replace(operand.resized(shape), placements=tuple(map(moved, operand.placements)))
