"""A case made ready to run. All that follows the families works on this, whichever one made it."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from harness._program.forms import Expectation, Source


@dataclass(frozen=True)
class Patch:
    """A change to torch under which a case runs: reference fixes by name, and config options."""

    fixes: tuple[str, ...] = ()
    config: tuple[tuple[str, Any], ...] = ()
    unset: tuple[str, ...] = ()  # options of --config that keep torch's default

    def __bool__(self) -> bool:
        return bool(self.fixes or self.config or self.unset)

    def __or__(self, other: "Patch") -> "Patch":
        fixes, config = tuple(sorted({*self.fixes, *other.fixes})), tuple(dict(self.config + other.config).items())
        return Patch(fixes, config, self.unset + other.unset)

    def __str__(self) -> str:
        return ", ".join([*(f"the fix {name}" for name in self.fixes), *(f"{k} = {v!r}" for k, v in self.config)])


def identify(op: str, spec: Mapping[str, Any]) -> str:
    return f"{op}-{hashlib.sha256(json.dumps(spec, sort_keys=True).encode()).hexdigest()[:12]}"


@dataclass(frozen=True)
class Subject:
    family: str
    case: Any  # the family's own record
    spec: dict[str, Any]  # that record as it is stored
    op: str
    source: Source
    expected: Expectation
    traits: Sequence[frozenset[str]] = ()  # by call; each includes `op=NAME` and the traits of the whole program
    dtype: str = ""
    covers: frozenset[str] = frozenset()  # the traits of `op` at which it could show a fault
    telling: bool = True  # False if it is invalid or empty, say, and so covers nothing but that
    goals: Mapping[str, float] = field(default_factory=dict)  # the traits that were on offer, with their worth
    patch: Patch = Patch()
    control: Source | None = None  # the same with nothing distributed. A failure counts only if this is right
    plain_steps: Callable[[], Source | None] = field(
        default=lambda: None, compare=False
    )  # or else its local steps alone

    @cached_property
    def id(self) -> str:
        return identify(self.op, self.spec)

    @property
    def world_size(self) -> int:
        return self.source.world_size

    @property
    def operations(self) -> list[str]:
        return list(dict.fromkeys(self.expected.ops)) or [self.op]
