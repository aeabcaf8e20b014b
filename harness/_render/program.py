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


@dataclass(frozen=True)
class Refusal:
    """Permission to raise, but only with a message that `pattern` finds."""

    reason: str
    pattern: str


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
    must_reject: str = ""
    refusals: tuple[Refusal, ...] = ()
    requires: tuple[str, ...] = ()
    traceable: bool = True  # Dynamo claims to trace all of it
    breaks_graph: bool = False  # on purpose
    eager_ranks: frozenset[int] = field(default_factory=frozenset)
    idle_ranks: frozenset[int] = field(default_factory=frozenset)  # have nothing to compile
    partly_eager: bool = False
    path: str = ""  # of a user's own program
    open_ended: bool = False  # it may show gradients for which there is no reference

    @property
    def id(self) -> str:
        return case_id(self.op, self.spec)

    @property
    def dtype(self) -> str:
        return self.case.dtype if self.case else ""
