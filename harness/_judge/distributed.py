"""Turns the ranks' parts of DTensors into the values that they stand for."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from harness._judge.compare import unpack
from harness._program.shards import wholes
from harness._worker.outcome import Outcome
from harness._worker.wire import pack

_CLAIM = " as"


def read_parts(everyone: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """What `local_parts` gave each rank. A plain value stays as its repr."""

    def read(name: str, value: Any) -> Any:
        if name.endswith(_CLAIM):
            return ast.literal_eval(value)
        return value if isinstance(value, str) else unpack(value)

    return [{name: read(name, value) for name, value in seen.items()} for seen in everyone]


def with_wholes(outcome: Outcome) -> Outcome:
    """Every rank must have answered, with as many rounds."""
    ranks = sorted(outcome.replies)
    rounds = [read_parts(each) for each in zip(*(outcome.replies[rank]["rounds"] for rank in ranks), strict=True)]
    replies = {rank: outcome.replies[rank] | {"rounds": [_packed(each, rank) for each in rounds]} for rank in ranks}
    claims = {name.removesuffix(_CLAIM): each[0] for name, each in rounds[0][0].items() if name.endswith(_CLAIM)}
    return replace(outcome, replies=replies, placements=claims, parts={r: outcome.replies[r]["rounds"] for r in ranks})


def _packed(everyone: Sequence[Mapping[str, Any]], rank: int) -> dict[str, Any]:
    return {
        name: pack(value, str(value.dtype), value.stride()) if isinstance(value, torch.Tensor) else value
        for name, value in wholes(everyone, rank).items()
    }
