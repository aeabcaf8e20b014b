"""What placements are called, in a program and among a case's traits."""

import re
from collections.abc import Sequence

from harness._families.dtensor.case import REPLICATE, Operand, Placements
from harness._program.nodes import Inapplicable
from harness._program.shards import span

REDUCTIONS = ("sum", "avg", "max", "min")


def shard_dim(placement: str) -> int | None:
    return int(placement[1:]) if placement[0] == "S" else None


def as_code(placements: Placements) -> str:
    return ", ".join({"R": "Replicate()", "S": f"Shard({p[1:]})", "P": f'Partial("{p[1:]}")'}[p[0]] for p in placements)


def within(placements: Placements, dims: int) -> Placements:
    """Replicated where they shard a dimension that a tensor lacks."""
    return tuple(REPLICATE if (shard_dim(each) or 0) >= dims and each[0] == "S" else each for each in placements)


def reductions_for(dtype: str) -> Sequence[str]:
    """Those for which `placed` can make parts that differ."""
    return REDUCTIONS if "float" in dtype else ("sum", "max", "min") if dtype in ("int32", "int64") else ()


def check(operand: Operand, mesh: Sequence[int]) -> None:
    placements, partial = operand.placements, {each[1:] for each in operand.placements if each[:1] == "P"}
    if len(placements) != len(mesh) or not all(re.fullmatch(r"R|S\d+|P[a-z]+", each) for each in placements):
        raise Inapplicable("it needs R, S0, Psum or the like for each dimension of the mesh")
    if within(placements, len(operand.shape)) != placements:
        raise Inapplicable("it shards a dimension that the tensor lacks")
    if len(partial) > 1 or not partial <= set(reductions_for(operand.dtype)):
        raise Inapplicable("a tensor is Partial in one way, which its dtype must allow")


def kinds(shape: Sequence[int], placements: Placements, mesh: Sequence[int]) -> set[str]:
    """How a tensor lies: replicate, or any of even, uneven, empty, twice and partial_sum and its like."""
    found, lengths = set(), {dim: {length} for dim, length in enumerate(shape)}
    for placement, ranks in zip(placements, mesh, strict=True):
        if (dim := shard_dim(placement)) in lengths and dim is not None:
            lengths[dim] = {span(length, ranks, at)[1] for length in lengths[dim] for at in range(ranks)}
            found |= {"twice"} if placements.count(placement) > 1 else set()
        elif placement[0] == "P":
            found.add(f"partial_{placement[1:]}")
    for dim in lengths.keys() & set(map(shard_dim, placements)):
        found.add("empty" if 0 in lengths[dim] else "uneven" if len(lengths[dim]) > 1 else "even")
    return found or {"replicate"}


def traits(found: set[str], key: str = "placed") -> set[str]:
    """With the wider kinds that these belong to: an empty shard is uneven too."""
    wider = {"shard"} if found & {"even", "uneven", "empty"} else set()
    wider |= {"uneven"} if "empty" in found else set()
    wider |= {"partial"} if any(each.startswith("partial") for each in found) else set()
    return {f"{key}={each}" for each in found | wider}
