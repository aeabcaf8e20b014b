"""The two things that any program comes to: source for the workers, and an expectation for the judge."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from harness._program.graph import Role
from harness._program.nodes import Ranks, Refusal


@dataclass(frozen=True)
class Source:
    """`text` defines `each_round`, which yields arguments; `program`, which gets compiled; and `observe`."""

    text: str
    world_size: int
    function: str = ""  # the source of `program` alone
    dynamic: str = "static"
    path: str = ""  # of a user's own file, which gets fresh workers and sees none of the prelude
    requires: tuple[str, ...] = ()
    eager_ranks: Ranks = ()
    traceable: bool = True  # Dynamo claims to trace all of it
    breaks_graph: bool = False  # on purpose
    partly_eager: bool = False  # on some rank, or before the compiled function
    graphs: int = 1  # that Dynamo makes for the sizes of its rounds
    passes: tuple[tuple[str, str], ...] = ()  # of the compiler, each with the variant that it is compiled under
    long: bool = False
    training: Mapping[str, Any] | None = None  # if the text is a training file instead: what to do with it
    probe: str = ""  # another way to run a user's file
    fill: int = 0  # a byte for newly allocated memory, so that a value which is never written shows

    @property
    def runs_eager_code(self) -> bool:
        return self.partly_eager or self.breaks_graph or not self.traceable


@dataclass(frozen=True)
class Expected:
    """One observed tensor or plain value. `signed` tells -0.0 from 0.0."""

    value: Any
    role: Role
    rtol: float = 0.0
    atol: float = 0.0
    signed: bool = False
    makers: tuple[int, ...] = (0,)  # the call that produced it, then the others that could have spoilt it


@dataclass(frozen=True)
class Expectation:
    values: Sequence[Sequence[Mapping[str, Expected | None]]]  # by rank, then by round; None is unspecified
    ops: tuple[str, ...] = ()  # of each call
    must_reject: str = ""
    rejecting: Ranks = ()  # the ranks that have the invalid argument
    refusals: tuple[Refusal, ...] = ()
    uncompiled: frozenset[int] = frozenset()  # ranks on which no graph has to run
    from_oracle: bool = True  # or else from a reference run
    open_ended: bool = False  # it has values for the results only
    in_step: bool = False  # the ranks must issue their collectives in one order
    sharded: bool = False  # the ranks give their parts of DTensors, and these values are the wholes
    measured: Callable[[], "Expectation"] | None = None  # with the full allowances, if these are quick, tighter ones

    @property
    def in_full(self) -> "Expectation":
        return replace(self, values=self.measured().values, measured=None) if self.measured else self

    def at(self, rank: int, round_: int) -> Mapping[str, Expected | None]:
        """A mode that needs several runs goes through the rounds again."""
        return self.values[rank][round_ % len(self.values[rank])]
