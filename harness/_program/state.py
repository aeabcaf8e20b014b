"""The oracle's tensors. They alias each other and record gradients just as the real ones do."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from harness._program import prelude, values
from harness._program.layouts import place
from harness._program.nodes import Alias, Constant, Inapplicable, Listed, Node, Ranks, Reduction, Step, Tensor, uses
from harness._program.semantics import DOCUMENTED, Semantics

Results = Sequence[torch.Tensor | None]  # for each rank of a group

# What the local steps of a program mean to the oracle.
_STEP_SCOPE = {"torch": torch, "opaque": torch.clone, "bumped": lambda x: x.add_(1)}


class State:
    """Each rank's variables, after the nodes that were applied. Raises Inapplicable where a value could round."""

    def __init__(self, world_size: int, semantics: Semantics = DOCUMENTED) -> None:
        self.scopes: list[dict[str, Any]] = [{"rank": rank} for rank in range(world_size)]
        self.semantics = semantics
        self.exchanges: list[Exchange] = []  # one for each call
        self.written: list[torch.Tensor] = []
        self.inexact: list[torch.Tensor] = []
        self.unspecified: set[tuple[int, str]] = set()

    def tensors(self, name: str, ranks: Ranks) -> list[torch.Tensor]:
        return [self.scopes[rank][name] for rank in ranks]

    def is_inexact(self, name: str, ranks: Ranks) -> bool:
        return any(shares_storage(tensor, self.inexact) for tensor in self.tensors(name, ranks))

    def is_exact(self, name: str, ranks: Ranks) -> bool:
        return not (self.is_inexact(name, ranks) or any((rank, name) in self.unspecified for rank in ranks))

    def apply(self, node: Node) -> None:
        """Any node but a Collective, which gets an `exchange`."""
        if isinstance(node, Step):
            self._step(node)
        elif isinstance(node, Alias):
            self.scopes[node.rank][node.name] = self.scopes[node.rank][node.other]
        fills = values.numbers(node) if isinstance(node, Tensor) else []
        for rank, scope in enumerate(self.scopes):
            if isinstance(node, Tensor):
                shape, fill = node.shapes[rank], fills[rank]
                made = prelude.tensor(fill, getattr(torch, node.dtype), "cpu", shape, *place(shape, node.layouts[rank]))
                scope[node.name] = self.bounded(made.detach().requires_grad_()) if node.leaf else made
            elif isinstance(node, Listed):
                scope[node.name] = [scope[item] for item in node.items] if node.only in (None, rank) else None
            elif isinstance(node, Constant):
                scope[node.name] = node.number

    def exchange(self, ranks: Ranks) -> "Exchange":
        self.exchanges.append(Exchange(self, ranks))
        return self.exchanges[-1]

    def bounded(self, tensor: torch.Tensor) -> torch.Tensor:
        """Its gradient must not round either."""
        if tensor.requires_grad:
            tensor.register_hook(self.semantics.require_room)
        return tensor

    def _step(self, step: Step) -> None:
        operand = next(name for name in uses(step) if name in self.scopes[step.ranks[0]])
        operands, code = self.tensors(operand, step.ranks), compile(step.expression, "oracle", "eval")
        self.written += operands if step.kind == "in_place" else []
        may_wrap = step.arithmetic and step.kind != "fitted" and values.kind(operands[0].dtype) == "int"
        if may_wrap and any(each.numel() and each.max() > torch.iinfo(each.dtype).max // 4 for each in operands):
            raise Inapplicable("an integer could overflow")
        for scope in (self.scopes[rank] for rank in step.ranks):
            result = scope[step.name] = eval(code, _STEP_SCOPE, scope)
            if step.arithmetic:
                self.semantics.require_room(self.bounded(result))
        if self.inexact and self.is_inexact(operand, step.ranks):
            self.inexact += self.tensors(step.name, step.ranks)


class Exchange:
    """What one call reads and leaves behind. Sequences have one item for each rank of its group."""

    def __init__(self, state: State, ranks: Ranks) -> None:
        self._state: State = weakref.proxy(state)  # it holds this, and a cycle would keep large tensors alive
        self.ranks = ranks
        self.reduction: Reduction | None = None
        self.written: list[torch.Tensor] = []
        self.operands: dict[str, list[torch.Tensor]] = {}

    @property
    def passed(self) -> list[torch.Tensor]:
        return [tensor for operand in self.operands.values() for tensor in operand]

    def read(self, name: str) -> list[Any]:
        held: list[Any] = self._state.tensors(name, self.ranks)
        self.operands[name] = [value for value in held if isinstance(value, torch.Tensor)]
        return held

    def include(self, part: "Exchange") -> None:
        """What the same call did in a part of these ranks."""
        self.reduction, self.written = part.reduction, self.written + part.written
        self.operands |= {name: self.operands.get(name, []) + held for name, held in part.operands.items()}

    def reduce(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        return self._state.semantics.reduce(tensors, self.reduction or "sum")

    def write(self, writes: Sequence[tuple[str, Results]]) -> None:
        """Leave results in tensors that exist. None leaves one as it is."""
        # Copy first: a result may be a view of a tensor that another write changes.
        for name, results in [(name, [t if t is None else t.clone() for t in each]) for name, each in writes]:
            targets = self._state.tensors(name, self.ranks)
            self.written += targets
            self._state.written += targets
            for target, result in zip(targets, results, strict=True):
                if result is not None:
                    _copy(target, result)
            self._finish(name)

    def give(self, name: str, results: Results) -> None:
        """Return results in new tensors."""
        like = next(tensor for tensor in results if tensor is not None)
        for rank, tensor in zip(self.ranks, results, strict=True):
            value = like.detach() if tensor is None else tensor
            self._state.scopes[rank][name] = value.clone(memory_format=torch.contiguous_format)
        self.leave_unspecified(name, results)
        self._finish(name)

    def leave_unspecified(self, name: str, results: Results) -> None:
        self._state.unspecified |= {(r, name) for r, each in zip(self.ranks, results, strict=True) if each is None}

    def _finish(self, name: str) -> None:
        state = self._state
        tensors = [state.bounded(tensor) for tensor in state.tensors(name, self.ranks)]
        rounds = self.reduction == "avg" and state.semantics.averages_round
        state.inexact += tensors if rounds and values.kind(tensors[0].dtype) != "int" else []


def shares_storage(tensor: torch.Tensor, others: Sequence[torch.Tensor]) -> bool:
    return any(tensor.untyped_storage() is other.untyped_storage() for other in others)


def overlaps(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 0 and any(s == 0 and n > 1 for s, n in zip(tensor.stride(), tensor.shape, strict=True))


def _copy(target: torch.Tensor, value: torch.Tensor) -> None:
    if overlaps(target):
        once = tuple(slice(1 if stride == 0 else None) for stride in target.stride())
        if not torch.equal(value, value[once].expand_as(value)):
            raise Inapplicable("different values for one memory location")
        target, value = target[once], value[once]
    target.copy_(value)
