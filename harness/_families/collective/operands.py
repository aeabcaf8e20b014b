"""The tensors handed to a call: where they come from and how they lie in memory."""

from collections.abc import Sequence
from math import prod
from typing import TypeVar

from harness._families.collective import options, steps
from harness._families.collective.builder import Builder
from harness._program.graph import Variable
from harness._program.layouts import layouts_for
from harness._program.nodes import Alias, Listed, Ranks, Reduction, Shape, Tensor
from harness._program.state import overlaps

T = TypeVar("T")


class Operands:
    """Adds the operands of one call, and gives their names. Sequences have one item for each member of its group."""

    def __init__(self, builder: Builder, choices: options.Choices, members: Ranks) -> None:
        self._builder, self._setting, self._choices, self._members = builder, builder.setting, choices, members
        self.reduction: Reduction | None = None

    def for_world(self, items: Sequence[T]) -> list[T]:
        """Ranks outside the group get the first member's item, and must leave it alone."""
        by_rank = dict(zip(self._members, items, strict=True))
        return [by_rank.get(rank, items[0]) for rank in self._setting.everyone]

    def flowing(self, shapes: Sequence[Shape], *, isolated: bool) -> str:
        """An input that may come from earlier in the program, through local steps."""
        builder, members = self._builder, self._members
        view = self._choices.take(steps.views(options.VIEW_LAYOUT, set(shapes)))
        shapes = [steps.shape_before_view(shape, view) for shape in shapes]
        name = self._from_earlier(shapes) if len(set(shapes)) == 1 and not isolated else self.fresh(shapes)
        builder.last_input = Variable(name, members)
        if not isolated:
            name = steps.apply_step(builder, self._choices, options.BEFORE, name, members)
        return steps.apply_view(builder, name, view, members)

    def fresh(self, shapes: Sequence[Shape], dtype: str = "") -> str:
        possible = layouts_for(shapes, expanded=True)
        layouts = [self._choices.take(options.LAYOUT.among(possible))] * len(self._setting.everyone)
        if len(self._members) > 1:
            odd = self._choices.take(options.ODD_LAYOUT.among(["same", *(e for e in possible if e != layouts[0])]))
            if odd != "same":
                layouts[self._setting.odd_rank] = odd
        fill, leaf = self._builder.drawn(self.reduction), self._setting.grad == "inputs"
        return self._builder.tensor("x", self.for_world(shapes), layouts, fill, dtype=dtype, leaf=leaf)

    def blank(self, shapes: Sequence[Shape], dtype: str) -> str:
        """An output, filled with a sentinel."""
        layout = self._choices.take(options.OUT_LAYOUT.among(layouts_for(shapes, expanded=False)))
        size, sentinel = len(self._setting.everyone), (1, 0, 0) if dtype == "bool" else (113,)
        return self._builder.tensor("out", self.for_world(shapes), [layout] * size, [sentinel] * size, dtype=dtype)

    def listed(self, stem: str, names: Sequence[str], only: int | None) -> str:
        name = self._builder.name(stem)
        self._builder.add(Listed(name, tuple(names), None if only is None else self._members[only]))
        return name

    def _from_earlier(self, shapes: Sequence[Shape]) -> str:
        builder, members, shape = self._builder, self._members, shapes[0]
        previous, same = (self._fitting(each, shape) for each in (builder.last_result, builder.last_input))
        several = len(members) > 1
        source = self._choices.take(
            options.SOURCE.where(
                previous=previous,
                same=same,
                odd_alias=several and same and self._can_alias(same, shape),
                odd_previous=several and previous,
                odd_same=several and same,
            )
        )
        earlier = previous if source.endswith("previous") else same
        if source in ("previous", "same"):
            return steps.refit(builder, earlier, shape, members)
        name = self.fresh(shapes)
        if source == "odd_alias":
            builder.add(Alias(name, earlier, self._setting.odd_rank))
        elif source != "fresh":
            odd, other = self._setting.odd_rank, steps.refit(builder, earlier, shape, members)
            return builder.step("picked", "picked", f"{other} if rank == {odd} else {name}", members)
        return name

    def _fitting(self, variable: Variable | None, shape: Shape) -> str:
        """Its name, if this call can use it."""
        if not variable or not set(self._members) <= set(variable.ranks) or (self._setting.wide and self.reduction):
            return ""
        tensors = self._builder.state.tensors(variable.name, self._members)
        return variable.name if len({t.shape for t in tensors}) == 1 and tensors[0].numel() and prod(shape) else ""

    def _can_alias(self, name: str, shape: Shape) -> bool:
        tensors = self._builder.state.tensors(name, self._members)
        is_argument = any(isinstance(node, Tensor) and node.name == name for node in self._builder.nodes)
        return is_argument and tensors[0].shape == shape and not any(map(overlaps, tensors))
