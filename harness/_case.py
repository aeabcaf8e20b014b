"""A case as data: enough to render the same program again, on any torch."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

Option = str | int
Shape = tuple[int, ...]

PLAIN_DTYPE = "float32"
MAX_WORLD_SIZE = 64
MAX_ELEMENTS = 1 << 24
# A case option: the function is first called with these shapes, written as in "2x3,4".
COMPILED_FOR = "compiled_for"
_NO_UNKNOWN_KEYS = {"extra": "forbid"}  # for witnesses in known.toml


@dataclass(frozen=True)
class Call:
    """One collective. `shape` is one rank's block; `options` holds only choices that are not the default."""

    __pydantic_config__ = _NO_UNKNOWN_KEYS

    op: str
    shape: Shape = (2,)
    options: Mapping[str, Option] = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    """A program of collectives. `options` holds the choices that concern all of it."""

    __pydantic_config__ = _NO_UNKNOWN_KEYS

    calls: tuple[Call, ...]
    world_size: int = 2
    dtype: str = PLAIN_DTYPE
    options: Mapping[str, Option] = field(default_factory=dict)
    seed: int = 0

    def to_json(self) -> dict[str, Any]:
        calls = [{"op": c.op, "shape": list(c.shape), "options": dict(c.options)} for c in self.calls]
        return {**vars(self), "calls": calls, "options": dict(self.options)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Case:
        calls = tuple(Call(c["op"], tuple(c["shape"]), c["options"]) for c in data["calls"])
        return cls(calls, data["world_size"], data["dtype"], data["options"], data["seed"])

    @property
    def id(self) -> str:
        return case_id(self.calls[-1].op, self.to_json())

    def with_call(self, index: int, call: Call) -> Case:
        return replace(self, calls=(*self.calls[:index], call, *self.calls[index + 1 :]))


def format_shapes(case: Case) -> str:
    return ",".join("x".join(map(str, call.shape)) or "-" for call in case.calls)


def parse_shapes(text: str) -> list[Shape]:
    return [() if shape == "-" else tuple(map(int, shape.split("x"))) for shape in text.split(",")]


def case_id(op: str, spec: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(spec, sort_keys=True).encode()).hexdigest()
    return f"{op}-{digest[:12]}"
