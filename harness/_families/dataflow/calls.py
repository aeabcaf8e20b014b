"""Lets a case file describe a call whose operands are a graph's own values."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from harness._families.collective import options
from harness._families.collective.builder import Builder
from harness._families.collective.operands import Operands
from harness._families.collective.operation import Operation
from harness._families.collective.options import Choices, Option
from harness._families.collective.site import Site
from harness._families.collective.writer import LEGACY, Recorder, Writer
from harness._program.graph import Variable
from harness._program.nodes import Inapplicable, Ranks, Shape
from harness._program.state import Exchange
from harness._weights import ORDINARY

T = TypeVar("T")

TWIN = "twin"  # another group of all the ranks
SPLIT = "split"  # each rank calls in its own part of the world, as along one dimension of a mesh
SUBGROUPS = ("last", "first", "even")  # the other ranks make no call
GROUP = Option[str]("group", ("world", TWIN, SPLIT, *SUBGROUPS), ORDINARY)


def split_size(world_size: int) -> int:
    return max((size for size in range(1, world_size) if world_size % size == 0), default=1)


class Misfit(Inapplicable):
    """With this block, the case file wants an input of another shape than the operand's."""

    def __init__(self, wanted: Shape) -> None:
        self.wanted = wanted


class _GivenOperands(Operands):
    """Hands out the part's operands in turn. An input that none fits is a new one."""

    def __init__(self, builder: Builder, choices: Choices, members: Ranks, given: Sequence[Variable]) -> None:
        super().__init__(builder, choices, members)
        self._given, self._first = list(given), True

    def for_world(self, items: Sequence[T]) -> list[T]:
        """The parts of a split are alike."""
        return super().for_world([*items] * (len(self._members) // len(items)))

    def flowing(self, shapes: Sequence[Shape], *, isolated: bool) -> str:
        return self.fresh(shapes)

    def fresh(self, shapes: Sequence[Shape], dtype: str = "") -> str:
        builder, first, self._first = self._builder, self._first, False
        if self._given and len(set(shapes)) == 1:
            name = self._given.pop(0).name
            if (held := builder.state.scopes[self._members[0]][name]).shape == shapes[0]:
                if str(held.dtype).removeprefix("torch.") == (dtype or builder.setting.dtype):
                    return name
            elif first:
                raise Misfit(shapes[0])
        everyone, leaf = builder.setting.everyone, builder.setting.grad == "inputs"
        fill = [tuple(1 + (rank + at * at + len(builder.nodes)) % 3 for at in range(7)) for rank in everyone]
        return builder.tensor("x", self.for_world(shapes), ["contiguous"] * len(everyone), fill, dtype=dtype, leaf=leaf)

    def listed(self, stem: str, names: Sequence[str], only: int | None) -> str:
        if only is not None:
            return super().listed(stem, names, only)
        return self._builder.step(stem, "list", f"[{', '.join(names)}]", self._members)


class CallWriter(Writer):
    def __init__(
        self, builder: Builder, op: Operation, block: Shape, choices: Choices, given: Sequence[Variable]
    ) -> None:
        self._holders = set(builder.setting.everyone).intersection(*(each.ranks for each in given))
        super().__init__(builder, op, block, choices)
        self._operands = _GivenOperands(builder, choices, self._members, given)
        self._in_default_group &= choices.taken.get(GROUP.name) not in (TWIN, SPLIT)
        self._split = choices.taken.get(GROUP.name) == SPLIT
        self._size = split_size(len(self._members)) if self._split else len(self._members)

    def describe(self) -> None:
        """As its case file says. Only then are the node's options and operands known."""
        if self._split:
            self._describe_parts()
        else:
            self._op.describe(Site(self, self.exchange, self.node.shape))
        taken = tuple(sorted(self._choices.taken.items()))
        self.node = replace(self.node, operands=tuple(self.exchange.operands), options=taken)

    def root(self) -> int:
        return super().root() % self._size

    def peer(self, keyword: str, ranks: Sequence[int]) -> str:
        if self._split:
            raise Inapplicable("each part would name other ranks")
        return super().peer(keyword, ranks)

    def group(self) -> str:
        if self._split and self._function.startswith(LEGACY):
            raise Inapplicable("each part would name other ranks")
        return self._builder.constant("group", f"own_part({self._size})") if self._split else super().group()

    def _functional_group(self) -> str:
        return self.group() if self._split else super()._functional_group()

    def _describe_parts(self) -> None:
        """The first part writes the source, and the others only give their results."""
        builder, recorder, whole = self._builder, Recorder(self), self.exchange
        for start in range(0, len(self._members), self._size):
            part = Exchange(builder.state, self._members[start : start + self._size])
            writer = Recorder(None, recorder.answers) if start else recorder
            self._op.describe(Site(writer.as_writer(), part, self.node.shape))
            whole.include(part)
        builder.in_flight |= {each: whole.passed for each in builder.in_flight if each.name in self.results}

    def _choose_members(self) -> Ranks:
        everyone = self._setting.everyone
        groups = dict(zip(GROUP.values, (*[everyone] * 3, everyone[1:], everyone[:-1], everyone[::2]), strict=True))
        if len(everyone) == 1 or split_size(len(everyone)) < self._op.min_size:
            del groups[SPLIT]
        # A backward pass must reach each call on all its ranks, which mixed groups cannot promise.
        least = len(everyone) if self._setting.grad == "inputs" else min(2, len(everyone))
        names = [name for name, ranks in groups.items() if len(ranks) >= least and self._holders.issuperset(ranks)]
        if not names or len(everyone) < self._op.min_size:
            raise Inapplicable("too few ranks hold its operands")
        return groups[self._choices.take(GROUP.among(names))]


# Of a part.
CHECKPOINT = Option[options.Flag]("checkpoint", ("no", "yes"))
RESULT = Option[str]("result", ("used", "kept", "unused"))
LATE_WAIT = Option[options.Flag]("late_wait", ("no", "yes"), 1.0)
