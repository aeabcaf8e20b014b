"""A rendered case: the text that runs, and what it must give."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from harness._case import Case, Option, case_id

Role = Literal["result", "input", "storage", "gradient", "metadata", "return"]


@dataclass(frozen=True)
class Expected:
    """One observed tensor or plain value. `signed` tells -0.0 from 0.0."""

    value: Any
    role: Role
    rtol: float = 0.0
    atol: float = 0.0
    signed: bool = False
    makers: tuple[int, ...] = (0,)  # the collective that produced it, then the others that could have spoilt it


@dataclass(frozen=True)
class Refusal:
    """Permission to raise, but only with a message that `pattern` finds."""

    reason: str
    pattern: str


@dataclass(frozen=True)
class Patch:
    """A change to torch under which a program runs: reference fixes by name, and config options."""

    fixes: tuple[str, ...] = ()
    config: tuple[tuple[str, Any], ...] = ()

    def __bool__(self) -> bool:
        return bool(self.fixes or self.config)

    def __or__(self, other: "Patch") -> "Patch":
        return Patch(tuple(sorted({*self.fixes, *other.fixes})), tuple(dict(self.config + other.config).items()))

    def __str__(self) -> str:
        return ", ".join([*(f"the fix {name}" for name in self.fixes), *(f"{k} = {v!r}" for k, v in self.config)])


@dataclass(frozen=True)
class Program:
    """`text` defines `each_call`, which yields arguments; `program`, which gets compiled; and `observe`."""

    op: str
    text: str
    world_size: int
    spec: dict[str, Any]
    expected: Sequence[Sequence[Mapping[str, Expected | None]]]  # by rank, then by call; None is unspecified
    case: Case | None = None  # None for a user's own program
    traits: Sequence[frozenset[str]] = ()  # by collective; each includes `op=NAME` and the case's traits
    offered: Sequence[Mapping[str, Sequence[Option]]] = ()  # by collective, then the case's own
    graph: str = ""  # the source of `program` alone
    dynamic: str = "static"
    feeders: Sequence[frozenset[int]] = ()  # by collective: itself, and the earlier ones that its inputs depend on
    must_reject: str = ""
    rejecting: tuple[int, ...] = ()  # the ranks that have the invalid argument
    refusals: tuple[Refusal, ...] = ()
    requires: tuple[str, ...] = ()
    traceable: bool = True  # Dynamo claims to trace all of it
    breaks_graph: bool = False  # on purpose
    eager_ranks: frozenset[int] = field(default_factory=frozenset)
    idle_ranks: frozenset[int] = field(default_factory=frozenset)  # have nothing to compile
    partly_eager: bool = False
    path: str = ""  # of a user's own program
    open_ended: bool = False  # it has a reference for its results only
    patch: Patch = Patch()

    @property
    def id(self) -> str:
        return case_id(self.op, self.spec)

    @property
    def operations(self) -> list[str]:
        return list(dict.fromkeys(call.op for call in self.case.calls)) if self.case else [self.op]

    @property
    def dtype(self) -> str:
        return self.case.dtype if self.case else ""
