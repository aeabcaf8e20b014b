"""One call of a program under construction: its source lines, and the oracle's tensors beside them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch

from harness._case import Shape
from harness._render import values
from harness._render.choices import Choices, Inapplicable
from harness._render.layouts import place
from harness._render.lineage import Lineage, shares_storage
from harness._render.program import Refusal, Role
from harness._render.semantics import Semantics
from harness._worker import prelude

Ranks = tuple[int, ...]

# What the local steps of a program mean to the oracle.
_ORACLE_SCOPE = {"torch": torch, "opaque": torch.clone}


@dataclass(frozen=True)
class Line:
    source: str
    ranks: Ranks


@dataclass(frozen=True)
class Variable:
    """A name in the program, and the ranks on which it is a tensor."""

    name: str
    ranks: Ranks


@dataclass
class Draft:
    """`scopes[rank]` is that rank's variables. They alias and record gradients just as the real ones do."""

    world_size: int
    dtype: torch.dtype
    choices: Choices
    seed: int
    round: int  # which call of the program this is
    collectives: int
    semantics: Semantics
    wide: bool = False
    grad: str = "none"
    reused: bool = False
    reduces: bool = False

    setup: list[str] = field(default_factory=list)
    arguments: list[str] = field(default_factory=list)
    outside: list[Line] = field(default_factory=list)  # runs in eager, before the program
    body: list[Line] = field(default_factory=list)
    returned: list[Variable] = field(default_factory=list)
    watched: dict[str, Role] = field(default_factory=dict)  # by expression
    unspecified: set[tuple[int, str]] = field(default_factory=set)
    maybe_aliased: set[str] = field(default_factory=set)
    inexact: list[torch.Tensor] = field(default_factory=list)
    written: list[torch.Tensor] = field(default_factory=list)
    in_flight: list[tuple[Variable, list[torch.Tensor]]] = field(default_factory=list)
    leaves: list[str] = field(default_factory=list)
    last_input: Variable | None = None
    last_result: Variable | None = None

    refusals: list[Refusal] = field(default_factory=list)
    requires: list[str] = field(default_factory=list)
    traits: set[str] = field(default_factory=set)
    must_reject: str = ""
    rejecting: set[int] = field(default_factory=set)
    lineage: Lineage = field(default_factory=Lineage)

    def __post_init__(self) -> None:
        self.everyone: Ranks = tuple(range(self.world_size))
        self.scopes: list[dict[str, Any]] = [{"rank": rank} for rank in self.everyone]
        self.lines = self.body
        self._names: Counter[str] = Counter()

    @property
    def odd_rank(self) -> int:
        """The rank that differs from the others, wherever one does."""
        return self.choices.choose("odd_rank", self.everyone)

    def name(self, stem: str) -> str:
        self._names[stem] += 1
        name = stem if self._names[stem] == 1 else f"{stem}{self._names[stem]}"
        self.lineage.owners[name] = self.lineage.current
        return name

    def by_rank(self, items: Sequence[object]) -> str:
        sources = [values.literal(item) for item in items]
        return sources[0] if len(set(sources)) == 1 else f"[{', '.join(sources)}][rank]"

    def declare(self, stem: str, source: str, oracle: Sequence[object]) -> str:
        """Add an argument of the program."""
        name = self.name(stem)
        self.setup.append(f"{name} = {source}")
        self.arguments.append(name)
        for scope, value in zip(self.scopes, oracle, strict=True):
            scope[name] = value
        return name

    def tensor(
        self,
        stem: str,
        shapes: Sequence[Shape],
        layouts: Sequence[str],
        *,
        fill: Sequence[list[values.Number]] | None = None,
        dtype: torch.dtype | None = None,
        reduction: str = "",
        leaf: bool = False,
    ) -> str:
        """Add a tensor argument. Every sequence has one item for each rank of the world."""
        dtype = dtype or self.dtype
        strides, offsets = zip(*map(place, shapes, layouts), strict=True)
        if len(set(shapes)) > 1:
            self.traits.add("ranks_differ")
        if fill is None:
            draw = values.wide if self.wide else values.plain
            salt = self.seed + 5 * self.round + len(self.arguments)
            fill = [
                draw(dtype, _period(shape, stride), rank, self.world_size, salt, reduction)
                for rank, (shape, stride) in enumerate(zip(shapes, strides, strict=True))
            ]
        parts = [self.by_rank(fill), str(dtype), "device", self.by_rank(shapes)]
        parts += [self.by_rank(strides)] if any(stride is not None for stride in strides) else []
        parts += [self.by_rank(offsets)] if any(offsets) else []
        oracle = [
            prelude.tensor(fill[rank], dtype, "cpu", shapes[rank], strides[rank], offsets[rank])
            for rank in self.everyone
        ]
        if not leaf:
            return self.declare(stem, f"tensor({', '.join(parts)})", oracle)
        source = f"tensor({', '.join(parts)}).detach().requires_grad_()"
        self.leaves.append(self.declare(stem, source, [t.detach().requires_grad_() for t in oracle]))
        return self.leaves[-1]

    def emit(self, source: str, ranks: Ranks) -> None:
        self.lines.append(Line(source, ranks))

    def compute(self, stem: str, expression: str, ranks: Ranks, *, arithmetic: bool = False) -> str:
        """Add a local step. The oracle evaluates the very same expression."""
        name = self.name(stem)
        self.emit(f"{name} = {expression}", ranks)
        code = compile(expression, "oracle", "eval")
        for rank in ranks:
            result = self.scopes[rank][name] = eval(code, _ORACLE_SCOPE, self.scopes[rank])
            if arithmetic:
                # Values are not negative, so the result bounds every partial sum. Half, so rounding can't hide.
                values.require_exact(2 * values.magnitude(result), result.dtype)
                self.bound_gradient(result)
        return name

    def bound_gradient(self, tensor: torch.Tensor) -> None:
        if tensor.requires_grad:
            tensor.register_hook(lambda grad: values.require_exact(2 * values.magnitude(grad), grad.dtype))

    def tensors(self, name: str, ranks: Ranks) -> list[torch.Tensor]:
        return [self.scopes[rank][name] for rank in ranks]

    def prepare_write(self, name: str, ranks: Ranks) -> None:
        """Wait for collectives that still read this tensor: writing under them is the caller's race."""
        targets = self.tensors(name, ranks)
        self.written += targets
        for entry in list(self.in_flight):
            result, inputs = entry
            if any(shares_storage(target, inputs) for target in targets):
                self.emit(f"funcol.wait_tensor({result.name})", result.ranks)
                self.in_flight = [other for other in self.in_flight if other is not entry]

    def write(self, name: str, rank: int, value: torch.Tensor) -> None:
        target = self.semantics.target(self.scopes[rank][name])
        if overlaps(target):
            once = tuple(slice(1 if stride == 0 else None) for stride in target.stride())
            if not torch.equal(value, value[once].expand_as(value)):
                raise Inapplicable("different values for one memory location")
            target, value = target[once], value[once]
        target.copy_(value)


def overlaps(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 0 and any(s == 0 and n > 1 for s, n in zip(tensor.stride(), tensor.shape, strict=True))


def _period(shape: Shape, stride: Shape | None) -> int:
    return min(values.PERIOD, max(1, prod(shape)) if stride is None else 2 * prod(shape) + 3)
