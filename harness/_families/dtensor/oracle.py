"""What one process computes, and how far from float64 rounding can take it.

The allowance is measured, by running the case in its own dtypes on operands that are each one rounding away. That
shows how much the operation amplifies rounding, and which results a near tie decides.
"""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from random import Random
from typing import Any

import torch

from harness._families.dtensor.case import Case, Operand
from harness._families.dtensor.openness import Trace, check_headroom
from harness._families.dtensor.placements import within
from harness._families.dtensor.writer import numbers, statements
from harness._program.forms import Expected
from harness._program.graph import Role
from harness._program.nodes import Inapplicable
from harness._program.prelude import leaves, tensor
from harness._program.shards import gradients, local_parts

MULTIPLE = 4  # of the largest error that one process makes
ALL_RUNS, FIRST_RUNS = 24, 2  # on nudged operands. The first give a tighter allowance, which most results meet
_SAVED_RUNS = 6
_SLIGHT = 0.03  # of a gradient's size: the most that nudging what is saved may move it, in a coarse dtype
_TELLING = 0.25  # of a value's size. A wider allowance would pass a fault, so the value counts as open
MOST_ELEMENTS, _MOST_INCOMING = 20_000, 4
_INCOMING = "1.5 -0.75 2.25 0.5 -1.25 3.5 1.75"

Values = dict[str, Any]


class Oracle:
    """Raises Inapplicable if one process does not take the case, or leaves its result open."""

    def __init__(self, case: Case) -> None:
        self._case, self._trace = case, Trace()
        self._made: dict[Operand, torch.Tensor] = {}
        self.incoming: list[tuple[str, Operand]] = []
        self.writing: set[int] = set()  # the calls that write to a tensor that they were given
        self.aliasing: set[int] = set()  # those whose result shares memory with one
        try:
            self._calls = [
                compile(statements(call, f"y{at}", True), "case", "exec") for at, call in enumerate(case.calls)
            ]
            self.values = self._run(lambda _, made: made, traced=True)
        except Inapplicable:
            raise
        except Exception as error:
            raise Inapplicable(f"one process raises {type(error).__name__}: {error}") from error
        tensors = [each for each in self.values.values() if isinstance(each, torch.Tensor)]
        if any(each.layout != torch.strided or each.numel() > MOST_ELEMENTS for each in tensors):
            raise Inapplicable("a result is sparse or too large")
        check_headroom(tensors)  # gradients are not traced
        self.dtypes = self._trace.dtypes | {getattr(torch, each.dtype) for each in case.operands}
        self._eps = max((torch.finfo(d).eps for d in self.dtypes if d.is_floating_point or d.is_complex), default=0.0)

    @property
    def last_ops(self) -> Sequence[Any]:
        """The ATen ops of the last call."""
        return self._trace.ops

    def expected(self, runs: int) -> dict[str, Expected | None]:
        others, random = [self.values], torch.Generator().manual_seed(0)
        for _ in range(runs if any(each.is_float for each in self._case.operands) else 0):
            with suppress(Exception):  # a nudge may leave the operation's domain
                others.append(self._run(lambda operand, made: self._nudged(operand, made, random)))
        for steps in (-2, -1, 1, 2) if runs > FIRST_RUNS and any(map(_is_summed, self._case.operands)) else ():
            with suppress(Exception):
                others.append(self._run(partial(_neighbour, steps)))
        apart = self._with_saved_nudged(random) if self._case.incoming and runs > FIRST_RUNS else []
        return {name: self._expected(name, [*others, *apart]) for name in self.values}

    def _with_saved_nudged(self, random: torch.Generator) -> list[Values]:
        """Ranks may round a value anew for the backward pass, where one process cancels it exactly.

        A run that this upsets by far more than rounding has broken a test for equality, and is left out.
        """

        def nudged(saved: torch.Tensor) -> torch.Tensor:
            return _moved(saved, self._eps, random) if saved.is_floating_point() else saved

        def is_near(run: Values, name: str) -> bool:
            own = self.values[name]
            return torch.allclose(run[name], own, 0, min(_SLIGHT, self._eps**0.5) * _largest(own), equal_nan=True)

        runs = []
        for _ in range(_SAVED_RUNS):
            with suppress(Exception), torch.autograd.graph.saved_tensors_hooks(torch.detach, nudged):
                runs.append(self._run(lambda _, made: made))
        return [run for run in runs if all(is_near(run, name) for name in run if name.endswith(".grad"))]

    @cached_property
    def _precise(self) -> Values:
        default = torch.get_default_dtype()
        if not any(each.is_float for each in self._case.operands):  # then it is the default that they promote to
            torch.set_default_dtype(torch.float64)
        try:
            return self._run(lambda operand, made: made.double() if operand.is_float else made)
        except Exception:  # it may name a dtype that its operands must have
            return self.values
        finally:
            torch.set_default_dtype(default)

    def _tensor(self, operand: Operand) -> torch.Tensor:
        if operand not in self._made:
            self._made[operand] = tensor(numbers(operand), getattr(torch, operand.dtype), "cpu", operand.shape)
        return self._made[operand].clone()

    def _run(
        self, change: Callable[[Operand, torch.Tensor], torch.Tensor], *, traced: bool = False, upset: bool = False
    ) -> Values:
        case = self._case
        operands = {f"x{at}": change(x, self._tensor(x)).requires_grad_(x.grad) for at, x in enumerate(case.operands)}
        with warnings.catch_warnings(), torch.enable_grad():
            warnings.simplefilter("ignore")
            scope = {"torch": torch, "F": torch.nn.functional, "inf": math.inf, "nan": math.nan, **operands}
            for at, code in enumerate(self._calls):
                self._traced(at, scope) if traced else exec(code, scope)
            seen = leaves("result", scope[f"y{len(case.calls) - 1}"])
            if case.incoming:
                self.incoming = self.incoming or _incoming(seen, case)
                results = [seen[name] for name, _ in self.incoming]
                incoming = [change(g, self._tensor(g)).to(seen[name].dtype) for name, g in self.incoming]
                if upset:
                    _upset_backward(results)
                seen |= gradients(results, incoming, {n: x for n, x in operands.items() if _is_leaf(n, case)})
        return local_parts(seen | operands)

    def _traced(self, at: int, scope: Values) -> None:
        given = [scope[name] for name in self._case.calls[at].names]
        versions = [each._version for each in given]
        self._trace.ops.clear()
        with self._trace:
            exec(self._calls[at], scope)
        if versions != [each._version for each in given]:
            self.writing.add(at)
        result = scope[f"y{at}"]
        aliases = torch._C._is_alias_of  # type: ignore[attr-defined]
        if isinstance(result, torch.Tensor) and any(aliases(result, each) for each in given):
            self.aliasing.add(at)

    def _nudged(self, operand: Operand, made: torch.Tensor, random: torch.Generator) -> torch.Tensor:
        """The parts of a Partial are about twice as large as their sum, and round as such."""
        if not operand.is_float:
            return made
        return _moved(made, self._eps * 2 ** sum(each[0] == "P" for each in operand.placements), random)

    def _expected(self, name: str, others: Sequence[Values]) -> Expected | None:
        value, makers = self.values[name], (len(self._case.calls) - 1,)
        role: Role = "gradient" if name.endswith(".grad") else "result"
        if name[0] == "x" and role == "result":
            operand = self._case.operands[int(name[1:])]
            role = "input" if _equal(value, self._tensor(operand)) else "storage"
            if role == "input" and not any(each[0] == "P" for each in operand.placements):
                return Expected(value, role, makers=makers)
        precise, seen = self._precise.get(name), [each.get(name) for each in others]
        if not (isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())):
            return Expected(value, role, makers=makers) if all(_equal(value, e) for e in (precise, *seen)) else None
        if role == "gradient" and (self._has_nonfinite_operand or self._cancels(name)):
            return None
        allowance = _allowance(precise, seen, self._eps, self._scale)
        return None if allowance is None else Expected(precise.to(value.dtype), role, atol=allowance, makers=makers)  # type: ignore[union-attr]

    @cached_property
    def _has_nonfinite_operand(self) -> bool:
        """Autograd has other formulas for a tensor subclass, which agree only where there is a derivative."""
        return not all(self._tensor(each).isfinite().all() for each in self._case.operands if each.grad)

    def _cancels(self, gradient: str) -> bool:
        """Whether it is zero only because its terms cancel. One process rounds those alike, so it shows no error."""
        if _largest(self._precise[gradient]) > MULTIPLE * self._eps * self._scale:
            return False
        upset = self._run(lambda _, made: made, upset=True)[gradient]
        return _largest(upset) > MULTIPLE * _largest(self._precise[gradient])

    @cached_property
    def _scale(self) -> float:
        return max(_largest(self._tensor(each)) for each in self._case.operands)


def _moved(value: torch.Tensor, share: float, random: torch.Generator) -> torch.Tensor:
    signs = torch.randint(2, value.shape, generator=random).double() * 2 - 1
    return value.double().mul(1 + share * signs).to(value.dtype)


def _is_summed(operand: Operand) -> bool:
    return operand.is_float and not {"Psum", "Pavg"}.isdisjoint(operand.placements)


def _neighbour(steps: int, operand: Operand, made: torch.Tensor) -> torch.Tensor:
    """Parts may add up to a neighbouring float, and so tie exactly with a value that a nudge would only pass."""
    for _ in range(abs(steps)) if _is_summed(operand) else ():
        made = torch.where(made.isfinite() & (made != 0), made.nextafter(torch.full_like(made, steps * math.inf)), made)
    return made


def _upset_backward(results: Sequence[torch.Tensor]) -> None:
    """Each step of the backward pass scales each of its gradients by another factor near 1."""
    nodes, random = [each.grad_fn for each in results], Random(0)

    def scaled(found: Sequence[Any], _: object) -> tuple[Any, ...]:
        # Autograd's scalar stand-in for zeros would turn float64.
        return tuple(g if g is None else (g * random.uniform(0.9, 1.1)).to(g.dtype) for g in found)

    for node in nodes:
        if node is not None:
            node.register_hook(scaled)
            nodes += dict.fromkeys(each for each, _ in node.next_functions if each not in nodes)


def _is_leaf(name: str, case: Case) -> bool:
    return case.operands[int(name[1:])].grad


def _incoming(results: Mapping[str, Any], case: Case) -> list[tuple[str, Operand]]:
    found = [
        (name, Operand(tuple(y.shape), _INCOMING, within(case.incoming, y.dim()), str(y.dtype).removeprefix("torch.")))
        for name, y in results.items()
        if isinstance(y, torch.Tensor) and y.requires_grad and y.is_floating_point()
    ]
    if not found:
        raise Inapplicable("no result has a gradient")
    return found[:_MOST_INCOMING]


def _equal(first: Any, second: Any) -> bool:
    if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
        return type(first) is type(second) and bool(first == second)
    return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())


def _real(value: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(value.resolve_conj()) if value.is_complex() else value).double()


def _largest(value: torch.Tensor) -> float:
    return float(_real(value).abs().nan_to_num(0, 0, 0).max()) if value.numel() else 0.0


def _allowance(precise: Any, seen: Sequence[Any], eps: float, scale: float) -> float | None:
    """None if rounding decides too much of the value. `scale` is the size of the operands."""
    if any(not isinstance(each, torch.Tensor) or each.shape != seen[0].shape for each in (precise, *seen)):
        return None
    wanted, runs = _real(precise), _real(torch.stack(list(seen)))
    finite = wanted.isfinite()
    if not bool(torch.where(finite, runs.isfinite(), (runs == wanted) | (runs.isnan() & wanted.isnan())).all()):
        return None
    size = _largest(wanted)
    size = size if size > MULTIPLE * eps * scale else scale  # what is left of terms that cancel is their rounding
    allowance = MULTIPLE * max(_largest(runs - wanted), eps * size)
    return float(f"{allowance:.2g}") if allowance <= _TELLING * size else None
