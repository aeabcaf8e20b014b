"""This family's record: a graph of inputs, steps and calls, and the passes that it is compiled under."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated

from pydantic import Field

from harness._families.dataflow.steps import STEPS
from harness._program.nodes import Shape, Value

INPUT = "input"
_NO_UNKNOWN_KEYS = {"extra": "forbid"}  # for witnesses in known.toml


@dataclass(frozen=True)
class Part:
    """`op` is `input`, a kind of step, or an operation. `of` are the places of its operands among the earlier parts."""

    __pydantic_config__ = _NO_UNKNOWN_KEYS

    op: str
    of: tuple[int, ...] = ()
    shape: Shape = ()  # of an input
    options: Mapping[str, Value] = field(default_factory=dict)
    origin: Annotated[int | None, Field(exclude=True)] = field(default=None, compare=False)  # its place before any edit

    @property
    def is_call(self) -> bool:
        return self.op != INPUT and self.op not in STEPS

    def with_options(self, changes: Mapping[str, Value | None]) -> "Part":
        """A value of None removes one."""
        return replace(self, options={k: v for k, v in sorted({**self.options, **changes}.items()) if v is not None})


@dataclass(frozen=True)
class Flow:
    """`passes` gives a variant by name. Those that torch has on by default are listed only to be `off`."""

    __pydantic_config__ = _NO_UNKNOWN_KEYS

    parts: tuple[Part, ...]
    world_size: int = 2
    options: Mapping[str, Value] = field(default_factory=dict)
    passes: Mapping[str, str] = field(default_factory=dict)
    seed: int = 0

    @property
    def calls(self) -> list[Part]:
        return [part for part in self.parts if part.is_call]

    @property
    def call_places(self) -> list[int]:
        return [at for at, part in enumerate(self.parts) if part.is_call]

    def users(self, place: int) -> list[int]:
        return [at for at, part in enumerate(self.parts) if place in part.of]

    def with_part(self, place: int, part: Part) -> "Flow":
        return replace(self, parts=(*self.parts[:place], part, *self.parts[place + 1 :]))
