"""What a case file works with: one call site of a collective."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch

from harness._case import Option, Shape
from harness._render import groups, reductions
from harness._render.choices import Choices, Inapplicable
from harness._render.draft import Draft, Variable
from harness._render.operands import Operand, Operands
from harness._render.program import Refusal
from harness._render.values import kind

if TYPE_CHECKING:
    from harness._catalog import Collective

T = TypeVar("T", bound=Option)
# One value for the whole group, or a list with one for each of its ranks.
Shapes = Shape | list[Shape]
Tensors = torch.Tensor | Sequence[torch.Tensor | None]

_LEGACY = "torch.ops.c10d_functional."


class Site:
    """Describes a call and its documented result. Ranks are counted within the group, from 0.

    The harness supplies the rest: groups, layouts, values, the program around the call, gradients.

    Attributes: `size` of the group; `shape` of one rank's block; `dtype`; `function`, the name under
    which the operation is called this time; `members`, the group's global ranks.
    """

    def __init__(self, draft: Draft, op: Collective, shape: Shape, choices: Choices, outside: bool) -> None:
        self._draft: Draft = draft
        self._op, self._choices, self._outside = op, choices, outside
        self.members = groups.choose_members(draft, choices, op.min_size)
        self.size: int = len(self.members)
        self.shape = shape
        self.dtype = draft.dtype
        names = [op.function, *(n for n in op.also if draft.grad != "inputs" or not n.startswith(_LEGACY))]
        self.function = choices.choose("name", names, 0.3)
        draft.requires.append(self.function)
        self._operands = Operands(draft, choices, self.members)
        draft.lineage.begin(self._operands.passed)
        self._writes: list[tuple[str, Sequence[torch.Tensor | None]]] = []
        self._results: list[Variable] = []
        self._traits: set[str] = set() if op.traced else {"untraced"}

    def choose(self, name: str, alternatives: Sequence[T], chance: float = 0.5) -> T:
        """Draw an option. List the simplest first; `chance` is that of taking any other."""
        return self._choices.choose(name, alternatives, chance)

    def dim(self) -> int:
        """Draw a dimension of the block, negative ones too."""
        count = len(self.shape)
        return int(self.choose("dim", [*range(max(count, 1)), *range(-1, -count - 1, -1)], 0.6))

    def scaled(self, dim: int = 0) -> Shape:
        """The shape of the group's blocks, concatenated along `dim`."""
        shape = list(self.shape or (1,))
        shape[dim] *= self.size
        return tuple(shape)

    def root(self) -> int:
        """Draw a rank of the group. Later calls of the same program get another."""
        first: int = self.choose("root", range(self.size))
        return (first + self._draft.round) % self.size

    def peer(self, keyword: str, ranks: int | list[int]) -> str:
        """`src=...` or `dst=...` as a global rank, or its `group_` form where the function has one."""
        ranks = self._each(ranks)
        if self._op.family == "dist" and self._choices.flag("group_rank", 0.25):
            return f"group_{keyword}={self.argument(keyword, ranks)}"
        return f"{keyword}={self.argument(keyword, [self.members[rank] for rank in ranks])}"

    def argument(self, name: str, by_rank: Sequence[object]) -> str:
        """Source for a value that is not a tensor and may differ by rank or by call."""
        draft = self._draft
        everyone = self._operands.for_world(by_rank)
        source = draft.by_rank(everyone)
        if source.endswith("[rank]"):
            draft.traits.add("ranks_differ")
        elif not draft.reused:
            return source
        return draft.declare(name, source, everyone)

    def reduction(self) -> str:
        """Draw a reduce op and give its source. Call it before making inputs, whose values depend on it."""
        draft, family = self._draft, self._op.family
        names = [n for n in reductions.reductions_for(self.dtype) if n != "premul_sum" or family == "dist"]
        if draft.grad == "inputs" and draft.collectives > 1:
            names = ["sum"]  # the others' gradients are exact only on their own
        name = self._operands.reduction = self.choose("reduce", names, 0.5)
        self._traits |= {"reduces", f"reduction={name}"}
        draft.reduces = True
        if draft.grad == "inputs" and name != "sum":
            self.may_refuse("no backward for this reduce op", r"backward only supports|not supported|only .*sum")
        if name == "premul_sum":
            self.may_refuse("Dynamo has no form of PREMUL_SUM", r"Unsupported all_reduce op|unhashable", untraced=True)
            return f"dist._make_nccl_premul_sum({reductions.PREMUL_FACTOR})"
        return repr(name) if family == "funcol" else f"dist.ReduceOp.{name.upper()}"

    def reduce(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """The documented result of the drawn reduce op."""
        return self._draft.semantics.reduce(tensors, self._operands.reduction)

    def input(self, shape: Shapes | None = None, *, isolated: bool = False) -> Operand:
        """An input tensor. An `isolated` one shares memory with nothing else in the program."""
        return self._operands.flowing(self._each(self.shape if shape is None else shape), isolated=isolated)

    def inputs(self, shapes: Sequence[Shapes], *, only: int | None = None) -> Operand:
        """A list of input tensors. With `only`, every other rank has None."""
        names = [self._operands.fresh(self._each(shape)) for shape in shapes]
        return self._operands.listed("xs", names, only)

    def output(self, result: Tensors, *, checks: Sequence[str] = ()) -> Operand:
        """A tensor that the call must fill with `result`.

        `checks` names the wrong outputs that it must reject: `dtype`, `longer` and `extra_dim`.
        """
        results = self._each(result)
        like = next(tensor for tensor in results if tensor is not None)
        shapes = [tuple((like if tensor is None else tensor).shape) for tensor in results]
        dtype, draft = self.dtype, self._draft
        simple = draft.collectives == 1 and draft.grad == "none" and not self._outside
        flaws = checks if simple and all(0 not in shape for shape in (*shapes, self.shape)) else ()
        flaw = self.choose("invalid", ["no", *flaws], 0.15)
        if flaw == "dtype":
            dtype = torch.int64 if dtype != torch.int64 else torch.float32
        elif flaw == "longer":
            shapes = [(shape[0] + 1, *shape[1:]) if shape else (2,) for shape in shapes]
        elif flaw == "extra_dim":
            shapes = [(3, *shape) for shape in shapes]
        name = self._operands.blank(shapes, dtype)
        if flaw == "no":
            self._writes.append((name, results))
        else:
            draft.must_reject = f"an output of the wrong {'dtype' if flaw == 'dtype' else 'size'}"
            draft.rejecting |= {rank for rank, tensor in zip(self.members, results, strict=True) if tensor is not None}
        return self._operands.operand(name)

    def outputs(self, results: Sequence[Tensors], *, only: int | None = None, checks: Sequence[str] = ()) -> Operand:
        """A list of tensors that the call must fill. With `only`, every other rank has None."""
        if only is not None:
            results = [[t if at == only else None for at, t in enumerate(self._each(r))] for r in results]
        names = [self.output(result, checks=checks).name for result in results]
        return self._operands.listed("outs", names, only)

    def overwrite(self, operand: Operand, result: Tensors, *, index: int | None = None) -> None:
        """The call leaves `result` in an input, or in item `index` of a list. None means unspecified."""
        name, results = operand.name, self._each(result)
        if index is not None:
            scope = self._draft.scopes[self.members[0]]
            name = next(n for n in self._draft.arguments if scope[n] is scope[operand.name][index])
        self._writes.append((name, results))
        for rank, tensor in zip(self.members, results, strict=True):
            if tensor is None:
                self._draft.unspecified.add((rank, name))

    def group(self) -> str:
        """Source for the process group."""
        return groups.process_group(self._draft, self.members)

    def run(self, *arguments: object) -> None:
        """Call a function that works in place and returns None, or a work handle with `async_op`."""
        draft, sources = self._draft, [str(argument) for argument in arguments]
        if self.size < draft.world_size or self._choices.flag("explicit_group", 0.2):
            sources.append(f"group={self.group()}")
        call = f"{self.function}({', '.join(sources)}"
        comma = ", " if sources else ""
        if self._outside:
            draft.traits.add("in_flight")
            self.lines(f"{call}{comma}async_op=True)")
        elif self._choices.flag("async", 0.12):
            self._traits.add("untraced")
            self.lines(f"{call}{comma}async_op=True).wait()")
        elif self._choices.flag("check_return", 0.1):
            name = draft.name("returned")
            self.lines(f"{name} = {call})")
            draft.returned.append(Variable(name, self.members))
            draft.watched[name] = "return"
        else:
            self.lines(f"{call})")

    def lines(self, *sources: str) -> None:
        """Emit statements of your own, after which the outputs hold their results."""
        draft = self._draft
        for name, _ in self._writes:
            draft.prepare_write(name, self.members)
        for source in sources:
            draft.emit(source, self.members)
        # Copy first: a result may be a view of a tensor that another write changes.
        writes = [(name, [None if t is None else t.clone() for t in results]) for name, results in self._writes]
        for name, results in writes:
            for rank, tensor in zip(self.members, results, strict=True):
                if tensor is not None:
                    draft.write(name, rank, tensor)
            self._record(name, results)
        self._writes = []

    def returns(self, result: Tensors, *arguments: object) -> None:
        """Call a function that returns `result`. The group is added as the last argument."""
        self._call_for([result], arguments, unpack=False)

    def returns_list(self, results: Sequence[Tensors], *arguments: object) -> None:
        """Call a function that returns a list of tensors."""
        self._call_for(results, arguments, unpack=True)

    def must_reject(self, what: str) -> None:
        """The call is invalid, and must raise on every rank of the group."""
        self._draft.must_reject = what
        self._draft.rejecting.update(self.members)

    def may_refuse(self, reason: str, pattern: str, *, untraced: bool = False) -> None:
        """The call may raise with a message that the regular expression finds. If it returns, it must be right.

        With `untraced`, Dynamo refuses this form of it, so compiled code may fall back to eager.
        """
        self._traits |= {"untraced"} if untraced else set()
        self._draft.refusals.append(Refusal(reason, pattern))

    def requires(self, name: str) -> None:
        """The case is `unsupported` on a torch that lacks this dotted name."""
        self._draft.requires.append(name)

    def skip(self, reason: str) -> None:
        """These options have no documented result; draw again."""
        raise Inapplicable(reason)

    @property
    def differentiated(self) -> bool:
        """Whether gradients flow through this call."""
        return self._draft.grad == "inputs"

    def _call_for(self, results: Sequence[Tensors], arguments: Sequence[object], *, unpack: bool) -> None:
        draft, legacy = self._draft, self.function.startswith(_LEGACY)
        if legacy:
            self.group()  # a rank list names a group that must exist already
            group = f'"", {list(self.members)}, {self.size}'
        elif self._op.family == "funcol":
            group = groups.functional_group(draft, self._choices, self.members)
        else:
            group = f"group={self.group()}"
        names = [draft.name("y") for _ in results]
        target = f"[{', '.join(names)}]" if unpack else names[0]
        if self._writes:
            draft.maybe_aliased.update(names)  # what it returns may be the output that it was given
        self.lines(f"{target} = {self.function}({', '.join([*map(str, arguments), group])})")
        self._results = []
        for name, result in zip(names, results, strict=True):
            tensors = draft.semantics.returned(self._each(result), self._operands.passed, self._operands.reduction)
            like = next(tensor for tensor in tensors if tensor is not None)
            for rank, tensor in zip(self.members, tensors, strict=True):
                value = like.detach() if tensor is None else tensor
                draft.scopes[rank][name] = value.clone(memory_format=torch.contiguous_format)
                if tensor is None:
                    draft.unspecified.add((rank, name))
            if legacy:
                draft.emit(f"{name} = {_LEGACY}wait_tensor({name})", self.members)
            elif self._op.family == "funcol" and self._choices.flag("wait", 0.1):
                draft.emit(f"{name} = funcol.wait_tensor({name})", self.members)
            elif self._op.family == "funcol":
                draft.in_flight.append((Variable(name, self.members), self._operands.passed))
            self._record(name, tensors)

    def _record(self, name: str, results: Sequence[torch.Tensor | None]) -> None:
        if self._operands.reduction == "avg" and kind(self.dtype) != "int":
            self._draft.inexact += self._draft.tensors(name, self.members)
        self._results.append(Variable(name, self.members))

    def _each(self, value: Any) -> list[Any]:
        is_shape = isinstance(value, tuple) and all(isinstance(size, int) for size in value)
        if is_shape or isinstance(value, (int, torch.Tensor)):
            return [value] * self.size
        return list(cast(Sequence[Any], value))
