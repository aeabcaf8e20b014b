"""The tensors handed to a collective: where they come from and how they lie in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, TypeVar

import torch

from harness._case import Shape
from harness._render import steps
from harness._render.choices import Choices
from harness._render.draft import Draft, Ranks, Variable, overlaps
from harness._render.layouts import layouts_for
from harness._render.values import sentinel

T = TypeVar("T")


@dataclass(frozen=True)
class Operand:
    """A variable of the program. `ranks[i]` is its value, a tensor or a list, on the group's i-th rank."""

    name: str
    ranks: Sequence[Any]

    def __str__(self) -> str:
        return self.name


class Operands:
    """Makes the operands of one call. Sequences passed in have one item for each member of the group."""

    def __init__(self, draft: Draft, choices: Choices, members: Ranks) -> None:
        self._draft = draft
        self._choices = choices
        self._members = members
        self.reduction = ""
        self.traits: set[str] = set()
        self.passed: list[torch.Tensor] = []

    def for_world(self, items: Sequence[T]) -> list[T]:
        """Ranks outside the group get the first member's item, and must leave it alone."""
        by_rank = dict(zip(self._members, items, strict=True))
        return [by_rank.get(rank, items[0]) for rank in self._draft.everyone]

    def operand(self, name: str) -> Operand:
        ranks = [self._draft.scopes[rank][name] for rank in self._members]
        tensors = [value for value in ranks if isinstance(value, torch.Tensor)]
        self.passed += tensors
        if not all(tensor.is_contiguous() for tensor in tensors):
            self.traits.add("strided")
            orders = [sorted(range(t.dim()), key=t.stride().__getitem__, reverse=True) for t in tensors]
            if not all(t.permute(order).is_contiguous() for t, order in zip(tensors, orders, strict=True)):
                self.traits.add("gaps")
            if len({tensor.stride() for tensor in tensors}) > 1:
                self.traits.add("mixed_strides")
            if "gaps" not in self.traits and len({tuple(order) for order in orders}) > 1:
                self.traits.add("mixed_order")
        return Operand(name, [self._as_read(value) for value in ranks])

    def _as_read(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._as_read(item) for item in value]
        return value if value is None else self._draft.semantics.read(value)

    def flowing(self, shapes: Sequence[Shape], *, isolated: bool) -> Operand:
        """An input that may come from earlier in the program, through local steps."""
        draft, members = self._draft, self._members
        even = len(set(shapes)) == 1
        view = self._choices.choose("view_layout", steps.views_for(shapes[0]) if even else ["none"], 0.08)
        shapes = [steps.shape_before_view(shape, view) for shape in shapes]
        name = self._source(shapes) if even and not isolated else self.fresh(shapes)
        draft.last_input = Variable(name, members)
        if not isolated:
            name = steps.apply_step(draft, self._choices, "before", name, members)
        return self.operand(steps.apply_view(draft, name, view, members))

    def fresh(self, shapes: Sequence[Shape]) -> str:
        draft = self._draft
        options = layouts_for(shapes, expanded=True)
        layouts = [self._choices.choose("layout", options, 0.2)] * draft.world_size
        if len(self._members) > 1:
            others = ["same", *(layout for layout in options if layout != layouts[0])]
            odd = self._choices.choose("odd_layout", others, 0.2)
            if odd != "same":
                layouts[draft.odd_rank] = odd
        leaf = draft.grad == "inputs"
        name = draft.tensor("x", self.for_world(shapes), layouts, reduction=self.reduction, leaf=leaf)
        return self._watch(name)

    def blank(self, shapes: Sequence[Shape], dtype: torch.dtype) -> str:
        draft = self._draft
        layout = self._choices.choose("out_layout", layouts_for(shapes, expanded=False), 0.15)
        layouts, fill = [layout] * draft.world_size, [sentinel(dtype)] * draft.world_size
        return self._watch(draft.tensor("out", self.for_world(shapes), layouts, fill=fill, dtype=dtype))

    def listed(self, stem: str, names: Sequence[str], only: int | None) -> Operand:
        """A list argument. It is watched too, since a call must not swap its items."""
        draft = self._draft
        holders = draft.everyone if only is None else (self._members[only],)
        source = f"[{', '.join(names)}]" + ("" if only is None else f" if rank == {holders[0]} else None")
        lists = [[scope[n] for n in names] if scope["rank"] in holders else None for scope in draft.scopes]
        for name in names:
            self.operand(name)
        name = draft.declare(stem, source, lists)
        draft.watched[name] = "input"
        return self.operand(name)

    def _watch(self, name: str) -> str:
        self._draft.watched[name] = "input"
        if any(scope[name]._base is not None for scope in self._draft.scopes):
            self._draft.watched[f"{name}._base"] = "storage"
        return name

    def _source(self, shapes: Sequence[Shape]) -> str:
        draft, members, shape = self._draft, self._members, shapes[0]
        earlier = {"previous": draft.last_result, "same": draft.last_input}
        usable = {source: found.name for source, found in earlier.items() if found and self._fits(found, shape)}
        sources = ["fresh", *usable]
        if len(members) > 1:
            if "same" in usable and self._can_alias(usable["same"], shape):
                sources.append("odd_alias")
            sources += [f"odd_{source}" for source in usable]
        source = self._choices.choose("source", sources, 0.8)
        if source != "fresh":
            draft.lineage.take(usable["previous" if source.endswith("previous") else "same"])
        if source in usable:
            return steps.refit(draft, usable[source], shape, members)
        name = self.fresh(shapes)
        if source == "fresh":
            return name
        odd = draft.odd_rank
        if source == "odd_alias":
            draft.setup.append(f"{name} = {usable['same']} if rank == {odd} else {name}")
            draft.scopes[odd][name] = draft.scopes[odd][usable["same"]]
            return name
        other = steps.refit(draft, usable[source.removeprefix("odd_")], shape, members)
        return draft.compute("picked", f"{other} if rank == {odd} else {name}", members)

    def _fits(self, variable: Variable, shape: Shape) -> bool:
        if not set(self._members) <= set(variable.ranks) or (self._draft.wide and self.reduction):
            return False
        tensors = self._draft.tensors(variable.name, self._members)
        return len({t.shape for t in tensors}) == 1 and tensors[0].numel() > 0 and prod(shape) > 0

    def _can_alias(self, name: str, shape: Shape) -> bool:
        tensors = self._draft.tensors(name, self._members)
        return name in self._draft.arguments and tensors[0].shape == shape and not any(map(overlaps, tensors))
