"""Collects the nodes of one round. Which options apply depends on the tensors so far, so it keeps a state too."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from harness._families.collective import options
from harness._program.graph import Variable
from harness._program.nodes import (
    Argument,
    Constant,
    Drawn,
    Layout,
    Node,
    Ranks,
    Reduction,
    Shape,
    Statement,
    Step,
    Tensor,
)
from harness._program.state import State, shares_storage


@dataclass(frozen=True)
class Setting:
    """What holds for every call of a round."""

    everyone: Ranks
    dtype: str
    calls: int
    seed: int
    round: int
    grad: options.Grad
    wide: bool
    reused: bool  # there are other rounds, so what may change between them has to be an argument
    choices: options.Choices  # the case's own

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype

    @property
    def odd_rank(self) -> int:
        """The rank that differs from the others, wherever one does."""
        return self.choices.take(options.ODD_RANK.among(self.everyone))


class Builder:
    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.nodes: list[Node] = []
        self.returned: list[Variable] = []
        self.state = State(len(setting.everyone))
        self.outside = False  # whether new nodes run before the compiled function
        self.last_input: Variable | None = None
        self.last_result: Variable | None = None
        self.in_flight: dict[Variable, list[torch.Tensor]] = {}  # results not waited for, and what their calls read
        self._names: Counter[str] = Counter()

    def name(self, stem: str) -> str:
        self._names[stem] += 1
        return stem if self._names[stem] == 1 else f"{stem}{self._names[stem]}"

    def add(self, *nodes: Node) -> None:
        for node in nodes:
            self.nodes.append(node)
            self.state.apply(node)

    def constant(self, stem: str, source: str, number: int | None = None) -> str:
        self.add(Constant(name := self.name(stem), source, number))
        return name

    def drawn(self, reduction: Reduction | None) -> Drawn:
        arguments = sum(isinstance(node, Argument) for node in self.nodes)
        return Drawn(self.setting.seed + 5 * self.setting.round + arguments, self.setting.wide, reduction)

    def tensor(
        self,
        stem: str,
        shapes: Sequence[Shape],
        layouts: Sequence[Layout],
        fill: Drawn | Sequence[tuple[int, ...]],
        *,
        dtype: str = "",
        watched: bool = True,
        leaf: bool = False,
    ) -> str:
        """Every sequence has one item for each rank of the world."""
        name, dtype = self.name(stem), dtype or self.setting.dtype
        numbers = fill if isinstance(fill, Drawn) else tuple(fill)
        self.add(Tensor(name, dtype, tuple(shapes), tuple(layouts), numbers, watched, leaf))
        return name

    def step(self, stem: str, kind: str, expression: str, ranks: Ranks, *, arithmetic: bool = False) -> str:
        self.add(Step(name := self.name(stem), kind, expression, ranks, arithmetic, self.outside))
        return name

    def statement(self, source: str, ranks: Ranks) -> Statement:
        return Statement(source, ranks, self.outside)

    def waits(self, name: str, ranks: Ranks) -> list[Statement]:
        """For the calls that still read this tensor: writing under them is the caller's race."""
        targets = self.state.tensors(name, ranks)
        readers = [each for each, read in self.in_flight.items() if any(shares_storage(t, read) for t in targets)]
        for result in readers:
            del self.in_flight[result]
        return [self.statement(f"funcol.wait_tensor({result.name})", result.ranks) for result in readers]
