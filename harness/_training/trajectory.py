"""What the ranks recorded, joined into whole tensors step by step."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from harness._training.file import Unjudgeable
from harness._training.parts import Pieces, joined, locate, replicas, wide

Copies = dict[str, list[torch.Tensor]]  # by parameter, each replica


@dataclass(frozen=True)
class Step:
    batch: Any
    losses: list[torch.Tensor]  # by rank
    before: Copies  # the weights
    gradients: Copies
    late: Copies  # the gradients as the optimizer left them
    after: Copies
    modules: list[dict[str, Any]]  # by rank, if they were watched


class Trajectory:
    def __init__(self, saved: Sequence[Sequence[bytes]]) -> None:
        """By rank, then by step."""
        records = [[torch.load(io.BytesIO(each), weights_only=False) for each in rank] for rank in saved]
        starts = [rank[0]["start"] for rank in records]
        self.world_size = len(records)
        self.initial = {name: wide(each["values"]) for name, each in starts[0]["initial"].items()}
        self.dtypes = {name: each["values"].dtype for name, each in starts[0]["initial"].items()}
        self.precisions = {getattr(torch, name) for start in starts for name in start["precisions"]}
        if foreign := [name for start in starts for name in start["weights"] if name not in self.initial]:
            raise Unjudgeable(f"`parallelize` makes a parameter {foreign[0]} that `model` lacks; keep the names")
        names = [name for name in self.initial if any(name in start["weights"] for start in starts)]
        self._held = {name: _pieces([start["weights"] for start in starts], name) for name in names}
        self._places = locate(self.initial, self._held)
        if lost := [name for name, places in self._places.items() if places is None]:
            raise Unjudgeable(
                f"the ranks' shards of {lost[0]} are not rows or columns of the whole; "
                "cut it along one dimension with no padding, or make it a DTensor"
            )
        self.steps: list[Step] = []
        weights = self._copies([start["weights"] for start in starts])
        for step in zip(*records, strict=True):
            if not all(_same_batch(step[0]["batch"], rank["batch"]) for rank in step):
                raise Unjudgeable("`batch` gives other data on each rank; make it the whole batch, and use `split`")
            gradients = self._copies([rank["gradients"] for rank in step])
            rewritten = any(any(rank["late"].values()) for rank in step)
            late = self._copies([rank["gradients"] | rank["late"] for rank in step]) if rewritten else gradients
            after = self._copies([rank["weights"] for rank in step])
            losses = [loss.reshape(()) for loss in _pieces(step, "loss").values()]
            modules = [rank["modules"] for rank in step]
            self.steps.append(Step(step[0]["batch"], losses, weights, gradients, late, after, modules))
            weights = after

    def _copies(self, ranks: Sequence[Mapping[str, Any]]) -> Copies:
        """A gradient of None counts as zeros."""
        found = {}
        for name, held in self._held.items():
            pieces = _pieces(ranks, name)
            pieces |= {rank: torch.zeros_like(like) for rank, like in held.items() if rank not in pieces}
            found[name] = replicas(pieces, self._places.get(name), self.initial[name])
        return found


def _pieces(ranks: Sequence[Mapping[str, Any]], name: str) -> Pieces:
    try:
        return joined({rank: each.get(name) for rank, each in enumerate(ranks)})
    except ValueError as error:
        raise Unjudgeable(f"{name} cannot be put together: {error}") from error


def _same_batch(first: Any, second: Any) -> bool:
    tensors = [[leaf for leaf in tree_leaves(each) if isinstance(leaf, torch.Tensor)] for each in (first, second)]
    return all(a.shape == b.shape and bool(((a == b) | (a != a)).all()) for a, b in zip(*tensors, strict=False))
