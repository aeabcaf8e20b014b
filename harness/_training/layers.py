"""Finds the first module whose output, or whose output's gradient, is not that of one process.

A plain tensor on a rank may be the whole output, a block of it, or a term of a sum. Nothing says which, so each is
tried. This only locates a failure: no verdict rests on it.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import inf, sqrt
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from harness._training.comparison import MULTIPLE, divisors
from harness._training.measures import Measured
from harness._training.parts import Pieces, joined, wide
from harness._training.watch import Key

_UNLIKE = 0.7  # the relative error of an unrelated tensor is 1 or more
_BLOCK_MULTIPLE = 2 * MULTIPLE  # a block may round worse than the whole does on average


@dataclass(frozen=True)
class _Fit:
    key: Key
    error: float
    allowance: float
    partial: bool  # it is right once the ranks' tensors are summed

    @property
    def right(self) -> bool:
        return self.error <= self.allowance

    @property
    def may_drown(self) -> bool:
        """Inside a module whose output is right, a departure is taken for a layout of the module's own. But 16 bits
        can round away there what shows here, in a tensor that is still like the right one."""
        return not self.partial and self.error < _UNLIKE and self.allowance > torch.finfo(torch.float16).eps


def first_departure(
    step: int, batch: Any, ranks: Sequence[Mapping[str, Any]], exact: Mapping[str, Any], rounded: Mapping[str, Any]
) -> tuple[Measured | None, list[Measured]]:
    """The module at fault if one is seen, and the error of every output that could be compared."""
    outputs = list(_fits("outputs", ranks, exact, rounded, 1.0))
    right = [fit.key[0] for fit in outputs if fit.right]
    telling = [fit for fit in outputs if fit.right or fit.may_drown or not any(_inside(fit.key[0], r) for r in right)]
    drawn = [_measured(step, "output", fit) for fit in telling if not fit.partial]
    if not any(fit.right or fit.partial for fit in outputs) and not all(_is_block(batch, r["share"]) for r in ranks):
        return None, []
    if found := _first(step, "output", telling):
        return found, drawn
    # A rank's loss is a mean over its own share, which scales every gradient alike.
    comparable = {fit.key for fit in outputs if fit.right or fit.partial}
    for count in divisors(len(ranks)):
        fits = [fit for fit in _fits("gradients", ranks, exact, rounded, count) if fit.key in comparable]
        if fits and fits[0].right:
            return _first(step, "output gradient", fits), drawn
    return None, drawn


def _inside(name: str, outer: str) -> bool:
    return name != outer and (not outer or name.startswith(f"{outer}."))


def _is_block(batch: Any, share: Any) -> bool:
    """If a rank's share of the batch is no block of it, neither are its outputs."""
    pairs = zip(tree_leaves(batch), tree_leaves(share), strict=False)
    tensors = [pair for pair in pairs if all(isinstance(each, torch.Tensor) for each in pair)]
    return all(any(torch.equal(whole[block], own) for block in _blocks(whole, own)) for whole, own in tensors)


def _first(step: int, kind: str, fits: Sequence[_Fit]) -> Measured | None:
    for at, fit in enumerate(fits):
        if not (fit.right or fit.partial):
            if at and fits[at - 1].partial:
                return _measured(step, kind, fits[at - 1], "a partial sum that is never reduced")
            return _measured(step, kind, fit)
    return None


def _measured(step: int, kind: str, fit: _Fit, shape: str = "") -> Measured:
    return Measured(step=step, kind=kind, name=fit.key[0], error=fit.error, allowance=fit.allowance, shape=shape)


def _fits(
    kind: str, ranks: Sequence[Mapping[str, Any]], exact: Mapping[str, Any], rounded: Mapping[str, Any], scale: float
) -> Iterator[_Fit]:
    for key in (key for key in ranks[0][kind] if exact[kind].get(key) and rounded[kind].get(key)):
        whole, own = wide(exact[kind][key]["values"]), rounded[kind][key]["values"]
        if own.shape != whole.shape or not whole.isfinite().all() or not whole.any():
            continue
        allowance = _BLOCK_MULTIPLE * max(_error(whole, wide(own)), torch.finfo(own.dtype).eps / 2)
        with contextlib.suppress(ValueError):
            pieces = joined({rank: each[kind].get(key) for rank, each in enumerate(ranks)})
            if pieces and all(_blocks(whole, piece) for piece in pieces.values()):
                error = max(_error(whole, piece / scale) for piece in pieces.values())
                sums = _sums(pieces) if error > allowance else ()
                partial = any(all(_error(whole, each / scale) <= allowance for each in terms) for terms in sums)
                yield _Fit(key, error, allowance, partial)


def _sums(pieces: Pieces) -> Iterator[list[torch.Tensor]]:
    """For each way to group the ranks along an axis of a mesh, the sum of each group."""
    ranks = sorted(pieces)
    if len({piece.shape for piece in pieces.values()}) == 1:
        stacked = torch.stack([pieces[rank] for rank in ranks])
        for size in divisors(len(ranks))[1:]:
            for stride in divisors(len(ranks) // size):
                yield list(stacked.unflatten(0, (-1, size, stride)).sum(1).flatten(0, 1))


def _blocks(whole: torch.Tensor, piece: torch.Tensor) -> list[tuple[slice, ...]]:
    if whole.dim() != piece.dim() or not piece.numel():
        return []
    cuts = []
    for length, size in zip(whole.shape, piece.shape, strict=True):
        starts = {*range(0, length - size + 1, size), *range(length - size, -1, -size)}
        count = length // size if length % size == 0 and length > size else 0
        cuts.append([*(slice(at, at + size) for at in starts), *(slice(at, None, count) for at in range(count))])
    return list(product(*cuts))


def _error(whole: torch.Tensor, piece: torch.Tensor) -> float:
    """Relative, against the block that it is most like."""
    typical = float(whole.norm()) * sqrt(piece.numel() / whole.numel())
    errors = (float((piece - whole[b]).norm()) / max(typical, float(whole[b].norm())) for b in _blocks(whole, piece))
    return min((error for error in errors if error == error), default=inf)
