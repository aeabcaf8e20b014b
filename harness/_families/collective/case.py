"""This family's record: enough to build the same program again, on any torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from harness._program.nodes import Shape, Value

PLAIN_DTYPE, PLAIN_SHAPE = "float32", (2,)
_NO_UNKNOWN_KEYS = {"extra": "forbid"}  # for witnesses in known.toml


@dataclass(frozen=True)
class Call:
    """`shape` is one rank's block; `options` holds only choices that are not the default."""

    __pydantic_config__ = _NO_UNKNOWN_KEYS

    op: str
    shape: Shape = PLAIN_SHAPE
    options: Mapping[str, Value] = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    """`options` holds the choices that concern all of the program."""

    __pydantic_config__ = _NO_UNKNOWN_KEYS

    calls: tuple[Call, ...]
    world_size: int = 2
    dtype: str = PLAIN_DTYPE
    options: Mapping[str, Value] = field(default_factory=dict)
    seed: int = 0

    def to_json(self) -> dict[str, Any]:
        calls = [{"op": c.op, "shape": list(c.shape), "options": dict(c.options)} for c in self.calls]
        return {**vars(self), "calls": calls, "options": dict(self.options)}

    @property
    def shapes(self) -> list[Shape]:
        return [call.shape for call in self.calls]

    def with_call(self, index: int, call: Call) -> Case:
        return replace(self, calls=(*self.calls[:index], call, *self.calls[index + 1 :]))

    def with_shapes(self, shapes: list[Shape]) -> Case:
        return replace(self, calls=tuple(replace(c, shape=s) for c, s in zip(self.calls, shapes, strict=True)))

    def with_options(self, at: int | None, changes: Mapping[str, Value | None]) -> Case:
        """Those of call `at`, or with None the case's own. A value of None removes one."""
        holder = self if at is None else self.calls[at]
        options = {name: value for name, value in {**holder.options, **changes}.items() if value is not None}
        if at is None:
            return replace(self, options=options)
        return self.with_call(at, replace(self.calls[at], options=options))
