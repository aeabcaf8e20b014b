"""The record of a case. It holds its own code and values, so it runs whichever torch drew it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from math import prod

PREFIX = "dtensor."
REPLICATE = "R"

Placements = tuple[str, ...]  # one for each dimension of the mesh: R, S0, S1... or Psum, Pavg, Pmax, Pmin


@dataclass(frozen=True)
class Operand:
    """`values` are separated by spaces, and repeat to fill it."""

    shape: tuple[int, ...]
    values: str
    placements: Placements = ()
    dtype: str = "float32"
    grad: bool = False

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    def resized(self, shape: tuple[int, ...]) -> "Operand":
        return replace(self, shape=shape, values=" ".join(self.values.split()[: max(1, prod(shape))]))

    def fitted(self, old: tuple[int, ...], new: tuple[int, ...]) -> "Operand":
        """To go with an operand whose shape changes from `old` to `new`."""
        lengths = dict(zip(old[::-1], new[::-1], strict=False))
        return self.resized(new if self.shape == old else tuple(lengths.get(n, n) for n in self.shape))

    def with_lengths(self, new: Mapping[int, int]) -> "Operand":
        """Each length in `new` changes wherever it stands. Integers may be indices into one that shrinks."""
        operand = self.resized(tuple(new.get(length, length) for length in self.shape))
        if self.is_float or min(indices := [int(each) for each in operand.values.split()]) < 0:
            return operand
        bound = min((old for old in new if old > max(indices)), default=None)
        return replace(operand, values=" ".join(str(each % new[bound]) for each in indices)) if bound else operand


@dataclass(frozen=True)
class Call:
    """`code` is Python over the operands x0, x1... and the results y0, y1... of earlier calls.

    If it ends in an expression, that is its result. The name `to` in it stands for the placements `to`.
    """

    op: str
    code: str
    to: Placements = ()

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(re.findall(r"\b[xy]\d+\b", self.code)))

    @property
    def moved(self) -> str:
        """The tensor that goes to `to`. Empty if that is one which the code computes."""
        found = re.search(r"\b([xy]\d+)\.redistribute\(placements=to\b", self.code)
        return found[1] if found else ""

    def renamed(self, names: dict[str, str]) -> "Call":
        return replace(self, code=re.sub(r"\b[xy]\d+\b", lambda name: names.get(name[0], name[0]), self.code))


@dataclass(frozen=True)
class Case:
    """`incoming` places the gradients of the last call's results. Without it there is no backward pass."""

    mesh: tuple[int, ...]
    operands: tuple[Operand, ...]
    calls: tuple[Call, ...]
    incoming: Placements = ()

    @property
    def world_size(self) -> int:
        return prod(self.mesh)

    def operands_of(self, call: Call) -> list[Operand]:
        return [self.operands[int(name[1:])] for name in call.names if name[0] == "x"]

    def with_operands(self, operands: dict[int, Operand]) -> "Case":
        return replace(self, operands=tuple(operands.get(at, each) for at, each in enumerate(self.operands)))

    def without_calls(self, dropped: Collection[int] = ()) -> "Case":
        """And without the operands that nothing uses. The rest are numbered again."""
        kept = [at for at in range(len(self.calls)) if at not in dropped]
        used = list(dict.fromkeys(name for at in kept for name in self.calls[at].names if name[0] == "x"))
        names = {f"y{old}": f"y{new}" for new, old in enumerate(kept)} | {
            old: f"x{new}" for new, old in enumerate(used)
        }
        operands = tuple(self.operands[int(name[1:])] for name in used)
        incoming = self.incoming if any(each.grad for each in operands) else ()
        return Case(self.mesh, operands, tuple(self.calls[at].renamed(names) for at in kept), incoming)
