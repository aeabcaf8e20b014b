"""A flow in the making. Every choice is Hypothesis's, from a short list."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from hypothesis import strategies as st

from harness import _weights as weights
from harness._families.base import Space
from harness._families.chance import happens, one_of
from harness._families.collective import options
from harness._families.collective.build import Catalog
from harness._families.collective.options import Option
from harness._families.dataflow.assembly import Assembly
from harness._families.dataflow.calls import CHECKPOINT, GROUP, LATE_WAIT, RESULT, SUBGROUPS
from harness._families.dataflow.flow import INPUT, Flow, Part
from harness._families.dataflow.steps import STEPS
from harness._program.nodes import Inapplicable, Shape, Value
from harness._program.traits import option_trait

T = TypeVar("T")

MOST_CALLS = 24
_DTYPES = ("float32", "bfloat16", "float64", "int64", "float16", "int32")
_WIDTHS = (4, 3, 4, 2, 17)
# They would take a call out of the graph, or test only what it returns.
_NOT_DRAWN = (options.ASYNC.name, options.CHECK_RETURN.name)
_UNARY = tuple(name for name, kind in STEPS.items() if kind.operands == 1 and kind.effect != "view")
_VIEWS = tuple(name for name, kind in STEPS.items() if kind.effect == "view" and name != "own_chunk")
_JOINS = tuple(name for name, kind in STEPS.items() if kind.operands == 2 and name != "matmul")


class Sketch:
    """Its methods give the place of a part. They raise Inapplicable where none fits, and the earlier ones stay."""

    def __init__(
        self, draw: st.DrawFn, space: Space, flow: Flow, catalog: Catalog, ops: Sequence[str], *, training: bool
    ) -> None:
        self._draw, self._space, self._catalog, self.ops, self.training = draw, space, catalog, ops, training
        self.size, self._assembly = space.world_size, Assembly(flow, catalog, ops, has_function=space.has_function)
        self._dtypes = tuple(dtype for dtype in _DTYPES if dtype in space.dtypes)
        self.dtype = _DTYPES[0]
        self._density = self.one_of(weights.CALL_DENSITIES)
        self._ranks_differ = self.size > 1 and self.happens(weights.RANKS_DIFFER)
        self.joins = tuple(name for name in _JOINS if self._ranks_differ or name != "picked")
        self._checkpointing = self._undisturbed = False
        self._sealed: set[int] = set()

    def begin_motif(self, *, narrow: bool) -> None:
        """An undisturbed one has no drawn step or option, and no user outside it."""
        self.dtype = self.one_of(self._dtypes) if self.happens(weights.MOTIF_DTYPE) else _DTYPES[0]
        self._undisturbed = narrow and self.happens(weights.UNDISTURBED)
        self._checkpointing = self.training and self.happens(weights.CHECKPOINTED)

    @property
    def parts(self) -> list[Part]:
        return self._assembly.parts

    @property
    def calls(self) -> int:
        return sum(part.is_call for part in self.parts)

    def one_of(self, items: Sequence[T]) -> T:
        return one_of(self._draw, tuple(items))

    def happens(self, chance: float) -> bool:
        return happens(self._draw, chance)

    def shape_of(self, place: int) -> Shape:
        return tuple(self._assembly.tensor(place).shape)

    def dtype_of(self, place: int) -> str:
        return self._assembly.dtype(place)

    def other_dtype(self) -> str:
        return self.one_of([each for each in self._dtypes if each != self.dtype] or self._dtypes)

    def shape(self) -> Shape:
        """Its rows divide among the ranks, and on three of them among any two as well."""
        rows = self.one_of((2 * self.size, 2 * self.size, max(2, self.size)))
        return (rows,) if self.happens(weights.RARE) else (rows, self.one_of(_WIDTHS))

    def input(self, shape: Shape = (), dtype: str = "", *, bits: bool = False, plain: bool = False) -> int:
        """`bits` are zeros and ones, which keep a product small. A `plain` one needs no gradient."""
        dtype = dtype or self.dtype
        leaf = self.training and not plain and "float" in dtype and self.happens(weights.LEAF)
        chosen = {"dtype": dtype != _DTYPES[0] and dtype, "fill": bits and "bits", "grad": leaf and "yes"}
        for option in (options.LAYOUT, options.ODD_LAYOUT)[: 1 + self._ranks_differ]:
            if self.happens(weights.RARE * self._density):
                chosen[option.name] = self.one_of(("transposed", "stepped", "offset"))
        part = Part(INPUT, shape=shape or self.shape()).with_options({k: v or None for k, v in chosen.items()})
        return self._assembly.add(part)

    def earlier(self, fits: Callable[[int], bool] = lambda _: True) -> int | None:
        """One of the newest values, which may have users already."""
        places = [at for at in range(len(self.parts)) if self._assembly.is_uniform(at) and fits(at)]
        places = [at for at in places if at not in self._sealed]
        return self.one_of(places[-weights.RECENT :]) if places else None

    def operand(self, op: str, shape: Shape = (), dtype: str = "") -> int:
        """An earlier value or a new input, perhaps through a step."""
        plain = not self._catalog[op].differentiable

        def fits(at: int) -> bool:
            alike = shape in ((), self.shape_of(at)) and dtype in ("", self.dtype_of(at))
            return alike and not (plain and self._assembly.has_gradient(at))

        place = self.earlier(fits) if self.happens(weights.EARLIER_VALUE) else None
        place = self.input(shape, dtype, plain=plain) if place is None else place
        return self.maybe_step(place, keep=bool(shape))

    def step(self, kind: str, *operands: int, **chosen: Value) -> int:
        return self._add(Part(kind, operands, options=chosen))

    def maybe_step(self, place: int, *, keep: bool = False) -> int:
        """With `keep`, only one that leaves the shape and dtype as they are."""
        if not self._undisturbed and self.happens(weights.ORDINARY):
            with suppress(Inapplicable):
                made = self.any_step(place)
                same = (self.shape_of(made), self.dtype_of(made)) == (self.shape_of(place), self.dtype_of(place))
                return made if same or not keep else place
        return place

    def any_step(self, place: int) -> int:
        shape, dtype = self.shape_of(place), self.dtype_of(place)
        family = self.one_of(("unary", "unary", "view", "join", "matmul"))
        if family == "matmul" and len(shape) == 2 and "float" in dtype:
            matrix = self.input((shape[1], shape[1]), dtype, bits=True)
            if self.happens(weights.RARE):
                return self.step("addmm", place, matrix, self.input(shape, dtype))
            return self.step("matmul", place, matrix)
        if (
            family == "join"
            and (other := self.earlier(lambda at: at != place and self.shape_of(at) == shape)) is not None
        ):
            return self.step(self.one_of(self.joins), place, other)
        kind = self.one_of(_VIEWS if family == "view" else _UNARY)
        if kind == "cast":
            return self.step(kind, place, dtype=self.one_of([each for each in self._dtypes if each != dtype]))
        return self.step(kind, place)

    def call(self, op: str, *operands: int, like: Mapping[str, Value] | None = None, changed: bool = False) -> int:
        """Its options are those of `like`, or else drawn. With `changed` they are drawn where `like` has none."""
        if op not in self.ops or self.calls >= MOST_CALLS:
            raise Inapplicable("this call cannot be made")
        density = weights.UNLIKE_DENSITY if changed else self._density
        like = {} if like is None and self._undisturbed else like

        def pick(option: Option[Any]) -> Value:
            stated = (like or {}).get(option.name, option.values[0])
            others = [value for value in option.values[1:] if self._can_take(option, value)]
            drawn = others and (like is None or changed) and option.name not in _NOT_DRAWN
            chance = option.chance * (1 if option is LATE_WAIT else density)
            return self.one_of(others) if drawn and self.happens(chance) else stated

        return self._add(Part(op, operands), pick)

    def options_of(self, place: int) -> Mapping[str, Value]:
        return self.parts[place].options

    def finished(self) -> tuple[Part, ...]:
        """Some calls' results are dropped, and some values that have users are returned too."""
        parts, used = list(self.parts), {at for part in self.parts for at in part.of}
        for at, part in enumerate(parts):
            free = at not in self._sealed and (part.op != INPUT if at in used else part.is_call)
            if free and self.happens(weights.OTHER_USE):
                parts[at] = part.with_options({RESULT.name: "kept" if at in used else "unused"})
        return tuple(parts)

    def _can_take(self, option: Option[Any], value: Value) -> bool:
        if not self._ranks_differ and option.name == GROUP.name and value in SUBGROUPS:
            return False
        exists = option.name != options.NAME.name or self._space.has_function(str(value))
        return exists and self._space.runnable(option_trait(option.name, value))

    def _add(self, part: Part, pick: options.Picker | None = None) -> int:
        if self._checkpointing and any(map(self._assembly.has_gradient, part.of)):
            part = part.with_options({CHECKPOINT.name: "yes"})
        place = self._assembly.add(part, pick)
        self._sealed.update([place] * self._undisturbed)
        return place
