"""What a case file works with: one call of an operation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from harness._families.collective import options
from harness._families.collective.writer import Writer
from harness._program.nodes import Inapplicable, Shape, Value
from harness._program.state import Exchange, Results
from harness._weights import ORDINARY

T = TypeVar("T", bound=Value)
# One value for the whole group, or a list with one for each of its ranks.
Shapes = Shape | list[Shape]
Tensors = torch.Tensor | Results
_UNLIKE_REFUSED = r"(same|identical|invalid tensor) type|different dtypes"


@dataclass(frozen=True)
class Operand:
    """A variable of the program. `ranks[i]` is its value, a tensor or a list, on the group's i-th rank."""

    name: str
    ranks: Sequence[Any]

    def __str__(self) -> str:
        return self.name


class Site:
    """Describes a call and its documented result. Ranks are counted within the group, from 0.

    The harness supplies the rest: groups, layouts, values, the program around the call, gradients.

    Attributes: `size` of the group; `shape` of one rank's block; `dtype`; `function`, the name under
    which the operation is called this time; `members`, the group's global ranks.
    """

    def __init__(self, writer: Writer, exchange: Exchange, shape: Shape) -> None:
        self._writer, self._exchange = writer, exchange
        self._writes: list[tuple[str, Results]] = []
        self._second_dtype = ""
        self.function, dtype, self._grad = writer.begin()
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.members, self.size, self.shape = exchange.ranks, len(exchange.ranks), shape

    def choose(self, name: str, alternatives: Sequence[T], chance: float = ORDINARY) -> T:
        """Draw an option. List the simplest first; `chance` is that of taking any other, in the densest cases."""
        option = options.Option(name, tuple(alternatives), chance)
        return option.values[self._writer.choose(option)]

    def dim(self) -> int:
        """Draw a dimension of the block, negative ones too."""
        count = len(self.shape)
        dims: list[int] = [*range(max(count, 1)), *range(-1, -count - 1, -1)]
        return self.choose(options.DIM.name, dims)

    def scaled(self, dim: int = 0) -> Shape:
        """The shape of the group's blocks, concatenated along `dim`."""
        shape = list(self.shape or (1,))
        shape[dim] *= self.size
        return tuple(shape)

    def root(self) -> int:
        """Draw a rank of the group. Later rounds of the same program get another."""
        return self._writer.root()

    def peer(self, keyword: str, ranks: int | list[int]) -> str:
        """`src=...` or `dst=...` as a global rank, or its `group_` form where the function has one."""
        return self._writer.peer(keyword, self._each(ranks))

    def argument(self, name: str, by_rank: Sequence[object]) -> str:
        """Source for a value that is not a tensor and may differ by rank or by round."""
        return self._writer.argument(name, by_rank)

    def reduction(self) -> str:
        """Draw a reduce op and give its source. Do so before making inputs, whose values depend on it."""
        self._exchange.reduction, source = self._writer.reduction()
        return source

    def reduce(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """The documented result of the drawn reduce op."""
        return self._exchange.reduce(tensors)

    def input(self, shape: Shapes | None = None, *, isolated: bool = False) -> Operand:
        """An input tensor. An `isolated` one shares memory with nothing else in the program."""
        return self._operand(self._writer.input(self._each(self.shape if shape is None else shape), isolated))

    def inputs(self, shapes: Sequence[Shapes], *, only: int | None = None, unlike: bool = False) -> Operand:
        """A list of input tensors. With `only`, every other rank has None.

        With `unlike`, those after the first may have another dtype, which the call may refuse.
        """
        self._second_dtype = self._writer.second_dtype() if unlike else ""
        if self._second_dtype:
            self.may_refuse("members of unlike dtypes", _UNLIKE_REFUSED)
        dtypes = ["", *[self._second_dtype] * len(shapes)]
        names = [self._operand(self._writer.fresh(self._each(s), d)).name for s, d in zip(shapes, dtypes, strict=False)]
        return self._operand(self._writer.listed("xs", names, only))

    def output(self, result: Tensors, *, checks: Sequence[str] = ()) -> Operand:
        """A tensor that the call must fill with `result`.

        `checks` names the wrong outputs that it must reject: `dtype`, `longer` and `extra_dim`.
        """
        results = self._each(result)
        like = next(tensor for tensor in results if tensor is not None)
        shapes = [tuple((like if tensor is None else tensor).shape) for tensor in results]
        receivers = tuple(rank for rank, tensor in zip(self.members, results, strict=True) if tensor is not None)
        dtype = self._second_dtype * (str(like.dtype) == f"torch.{self._second_dtype}")
        name, flaw = self._writer.output(shapes, receivers, checks, dtype)
        if flaw == "no":
            self._writes.append((name, results))
        return self._operand(name)

    def outputs(self, results: Sequence[Tensors], *, only: int | None = None, checks: Sequence[str] = ()) -> Operand:
        """A list of tensors that the call must fill. With `only`, every other rank has None."""
        if only is not None:
            results = [[t if at == only else None for at, t in enumerate(self._each(r))] for r in results]
        names = [self.output(result, checks=checks).name for result in results]
        return self._operand(self._writer.listed("outs", names, only))

    def overwrite(self, operand: Operand, result: Tensors, *, index: int | None = None) -> None:
        """The call leaves `result` in an input, or in item `index` of a list. None means unspecified."""
        name, results = self._writer.overwritten(operand.name, index), self._each(result)
        self._exchange.leave_unspecified(name, results)
        self._writes.append((name, results))

    def group(self) -> str:
        """Source for the process group."""
        return self._writer.group()

    def run(self, *arguments: object) -> None:
        """Call a function that works in place and returns None, or a work handle with `async_op`."""
        self._writer.run([*map(str, arguments)])
        self._write()

    def lines(self, *sources: str) -> None:
        """Emit statements of your own, after which the outputs hold their results."""
        self._writer.lines(sources)
        self._write()

    def returns(self, result: Tensors, *arguments: object) -> None:
        """Call a function that returns `result`. The group is added as the last argument."""
        self._call_for([result], arguments, unpack=False)

    def returns_list(self, results: Sequence[Tensors], *arguments: object) -> None:
        """Call a function that returns a list of tensors."""
        self._call_for(results, arguments, unpack=True)

    def must_reject(self, what: str) -> None:
        """The call is invalid, and must raise on every rank of the group."""
        self._writer.must_reject(what, self.members)

    def may_refuse(self, reason: str, pattern: str, *, untraced: bool = False) -> None:
        """The call may raise with a message that the regular expression finds. If it returns, it must be right.

        With `untraced`, Dynamo refuses this form of it, so compiled code may fall back to eager.
        """
        self._writer.may_refuse(reason, pattern, untraced=untraced)

    def requires(self, name: str) -> None:
        """The case is `unsupported` on a torch that lacks this dotted name."""
        self._writer.requires(name)

    def skip(self, reason: str) -> None:
        """These options have no documented result; draw again."""
        raise Inapplicable(reason)

    @property
    def differentiated(self) -> bool:
        """Whether gradients flow through this call."""
        return self._grad == "inputs"

    def _call_for(self, results: Sequence[Tensors], arguments: Sequence[object], *, unpack: bool) -> None:
        names = self._writer.call_for(len(results), [*map(str, arguments)], unpack)
        self._write()
        for name, result in zip(names, results, strict=True):
            self._exchange.give(name, self._each(result))

    def _write(self) -> None:
        self._exchange.write(self._writes)
        self._writes = []

    def _operand(self, name: str) -> Operand:
        return Operand(name, self._exchange.read(name))

    def _each(self, value: Any) -> list[Any]:
        is_shape = isinstance(value, tuple) and all(isinstance(size, int) for size in value)
        return [value] * self.size if is_shape or isinstance(value, (int, torch.Tensor)) else list(value)
