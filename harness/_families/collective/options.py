"""The options that every operation gets. docs/case-options.md says what each does; case files add their own."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar, cast, get_args

from harness._program.graph import Dynamic, Reader
from harness._program.nodes import Layout, Reduction, Value
from harness._weights import LINKED, ORDINARY, RARE

T = TypeVar("T", bound=Value)


@dataclass(frozen=True)
class Option(Generic[T]):
    """Its values, the simplest first. That one is the default, and is not stored."""

    name: str
    values: tuple[T, ...] = ()
    chance: float = ORDINARY

    def among(self, values: Iterable[T]) -> "Option[T]":
        return Option(self.name, tuple(values), self.chance)

    def where(self, **applies: object) -> "Option[T]":
        """Without each named value whose condition is false."""
        return self.among(value for value in self.values if applies.get(str(value), True))


Picker = Callable[[Option[Any]], Value]


class Choices:
    """The options of one call or case: drawn by `pick`, or else read from `stored`.

    A stored option that is no longer on offer falls back to the default, so any edit of a case builds again.
    """

    def __init__(self, stored: Mapping[str, Value], pick: Picker | None = None) -> None:
        self._stored, self._pick = stored, pick
        self.offered: dict[str, Option[Any]] = {}
        self.taken: dict[str, Value] = {}

    def take(self, option: Option[T]) -> T:
        name, values = option.name, option.values
        if name not in self.offered:
            self.offered[name] = option
            value = self._pick(option) if self._pick and len(values) > 1 else self._stored.get(name, values[0])
            if value in values[1:]:
                self.taken[name] = value
        value = self.taken.get(name, self.offered[name].values[0])
        return cast(T, value if value in values else values[0])

    def flag(self, option: "Option[Flag]") -> bool:
        return self.take(option) == "yes"


Flag = Literal["no", "yes"]
Reuse = Literal["once", "values", "sizes"]
Grad = Literal["none", "weights", "inputs"]
Range = Literal["plain", "wide"]
Group = Literal["world", "last", "first", "even"]
Spelling = Literal["process_group", "name", "mesh", "mesh_dim", "ranks", "nested_ranks"]
Origin = Literal["fresh", "previous", "same", "odd_alias", "odd_previous", "odd_same"]
View = Literal["none", "transposed", "stepped", "offset"]
Local = Literal["none", "copy", "negate", "add", "scale", "cast", "in_place", "matmul", "custom_op", "graph_break"]
Use = Literal["used", "unused", "odd_unused"]

# Of a case.
DYNAMIC = Option[Dynamic]("dynamic", get_args(Dynamic))
REUSE = Option[Reuse]("reuse", get_args(Reuse))
GRAD = Option[Grad]("grad", get_args(Grad))
VALUES = Option[Range]("values", get_args(Range))
ODD_RANK = Option[int]("odd_rank")
GRAD_LAYOUT = Option[Layout]("grad_layout", get_args(Layout), RARE)
READ = Option[Reader]("read", get_args(Reader), RARE)
LATE = Option[Flag]("late", get_args(Flag), RARE)
ODD_EAGER = Option[Flag]("odd_eager", get_args(Flag), RARE)
COMPILED_FOR = Option[str]("compiled_for")  # shapes, as in "2x3,4". It is never drawn

# Of a call.
NAME = Option[str]("name")
REDUCE = Option[Reduction]("reduce", get_args(Reduction))
ROOT = Option[int]("root")
DIM = Option[int]("dim")
GROUP = Option[Group]("group", get_args(Group))
LONE_GROUP = Option[Group]("group", get_args(Group), RARE)  # in a world of two, a subgroup has one member
LAYOUT = Option[Layout]("layout", get_args(Layout))
ODD_LAYOUT = Option[Layout | Literal["same"]]("odd_layout", ("same", *get_args(Layout)))
OUT_LAYOUT = Option[Layout]("out_layout", get_args(Layout)[:-1])
SOURCE = Option[Origin]("source", get_args(Origin), LINKED)
BEFORE = Option[Local]("before", get_args(Local))
AFTER = Option[Local]("after", get_args(Local))
VIEW_LAYOUT = Option[View]("view_layout", get_args(View), RARE)
RESULT_VIEW = Option[View]("result_view", get_args(View), RARE)
RESULT = Option[Use]("result", get_args(Use), RARE)
GROUP_AS = Option[Spelling]("group_as", get_args(Spelling), RARE)
INVALID = Option[str]("invalid", ("no", "dtype", "longer", "extra_dim"), RARE)
WAIT = Option[str]("wait", ("no", "yes", "together"), RARE)
SECOND_DTYPE = Option[str]("second_dtype", ("same", "wider"), RARE)
GROUP_RANK, EXPLICIT_GROUP, ASYNC, CHECK_RETURN, BEFORE_GRAPH = (
    Option[Flag](name, get_args(Flag), RARE)
    for name in ("group_rank", "explicit_group", "async", "check_return", "before_graph")
)

# They put code around a call, and leave the call itself as it is.
SURROUNDINGS = {option.name for option in (BEFORE, VIEW_LAYOUT, AFTER, RESULT, RESULT_VIEW, BEFORE_GRAPH)}
