"""What a family must answer, and what it may add."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from hypothesis import reject
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from harness._families.stored import NOTHING_OWN, Own, Refused, shown
from harness._families.subject import Subject
from harness._program.emit import emit
from harness._program.evaluate import evaluate, expectation
from harness._program.graph import Program
from harness._program.nodes import Collective, Inapplicable
from harness._program.plain import plain_steps
from harness._program.smaller import smaller
from harness._program.state import Exchange
from harness._program.traits import call_traits, size_traits, traits

C = TypeVar("C")


@dataclass(frozen=True)
class Target:
    """An operation to search. It gets a pytest item at each world size, listed under `path`."""

    op: str
    path: Path | None = None
    doc: str = ""
    function: str = ""  # a dotted name, without which this torch cannot run it
    traced: bool = True
    min_size: int = 1
    long: bool = False  # its programs have many calls, and are there for the compiler's passes
    pooled: bool = False  # one of hundreds, which are searched together so that the time goes where it pays


@dataclass(frozen=True)
class Space:
    """What one item may draw."""

    op: str
    world_size: int
    dtypes: Sequence[str]
    companions: Sequence[str] = ()  # operations that may come earlier in the same program
    runnable: Callable[[str], bool] = lambda _: True  # whether the backend can run a trait at all
    wanted: Collection[str] = ()  # traits, passes or pooled operations that coverage lacks
    passes: Mapping[str, Sequence[str]] = field(default_factory=dict)  # that may be switched on, with their variants
    has_function: Callable[[str], bool] = lambda _: True
    earlier: Sequence[Subject] = ()  # that have passed, and that a case may go on from
    tried: Mapping[str, Collection[str]] | None = None  # by operation, how its first operand has lain so far


@contextmanager
def only_applicable() -> Iterator[None]:
    """Within a strategy: a draw that has no exact answer is made again."""
    try:
        yield
    except Inapplicable:
        reject()


@cache
def _reader(record: type) -> TypeAdapter[Any]:
    return TypeAdapter(record)


class Family(ABC, Generic[C]):
    """A kind of program, whose cases are records of type C. See docs/design.md."""

    name: ClassVar[str]
    record: ClassVar[type]
    searched: ClassVar[bool] = True  # or else users give its cases, and want an answer in every mode
    built_from: ClassVar[tuple[str, ...]] = ()  # the families whose calls it makes, and so whose known faults it meets
    audited: ClassVar[bool] = False  # its failures are told apart by the DTensor step that goes wrong

    def __init__(self, cases_folder: Path) -> None:
        self.targets: Mapping[str, Target] = {}

    def declares(self, op: str) -> bool:
        """Whether its programs may call it."""
        return op in self.targets

    @abstractmethod
    def cases(self, space: Space) -> st.SearchStrategy[Subject]:
        """What to try."""

    @abstractmethod
    def subject(self, case: C) -> Subject:
        """What source runs, and what is expected. Raises Inapplicable if there is no exact answer."""

    @abstractmethod
    def smaller(self, case: C) -> Sequence[C]:
        """What is simpler, the boldest first."""

    def applicable(self, cases: Iterable[C]) -> Iterator[Subject]:
        for case in cases:
            with suppress(Inapplicable):
                yield self.subject(case)

    def resized(self, case: C, world_size: int) -> list[C]:
        """The case on so many ranks, if it has such a form."""
        return [replace(case, world_size=world_size)]  # type: ignore[type-var]

    def others(self, subject: Subject, cases: Iterable[C]) -> Iterator[Subject]:
        """Those of these cases that apply and differ from the subject's, under its patch."""
        for other in self.applicable(case for case in cases if case != subject.case):
            if other.id != subject.id:
                yield replace(other, patch=subject.patch)

    def load(self, spec: Mapping[str, Any], own: Own = NOTHING_OWN) -> C:
        """A stored case, which anyone may have written. Raises Refused, or Inapplicable if this torch cannot run it."""
        try:
            case: C = _reader(self.record).validate_python(spec)
        except ValidationError as error:
            place = ".".join(map(str, error.errors()[0]["loc"]))
            raise Refused(f"is damaged at {shown(place)}; ask for an unedited folder") from error
        return self.vetted(case, own)

    def vetted(self, case: C, own: Own) -> C:
        """Raises Refused unless all of it that becomes source is as this family writes it, or is the user's own."""
        raise Refused(f"is of the family {self.name}, which cannot tell its own cases from others; search for it again")

    # For the search.

    def survey(self, space: Space, seed: int, shared_with: Sequence[int] = ()) -> Iterable[Subject]:
        """A plain case, changed in one respect at a time. The items at the world sizes `shared_with` divide them."""
        return ()

    def refusal_survey(self, space: Space) -> Iterable[Subject]:
        """Plain cases that between them show what a backend refuses. All ranks are alike."""
        return ()

    def variants(self, subject: Subject, *, resize: bool) -> Iterable[Subject]:
        """Cases that the same compiled function can serve: other data, or other sizes."""
        return ()

    def sizes(self, case: C) -> object:
        return None

    def following(self, case: C, earlier: C) -> Sequence[C]:
        """The case, with a first round of the sizes that its function was compiled for."""
        return ()

    def placed(self, case: C) -> list[str]:
        """The kinds of placement that its last call meets."""
        return []

    # For triage.

    def around(self, case: C, calls: Sequence[int], fired: Collection[str]) -> Sequence[C]:
        """Shortcuts for `smaller`, given the calls behind the first wrong value and the passes that fired."""
        return ()

    def ingredients(self, case: C) -> frozenset[object] | None:
        """Shrinking does not try a case that has only some of the ingredients of one that passed."""
        return None

    def at_full_cost(self, case: C) -> Sequence[C]:
        """A shrunk case without the settings that only made its trials cheaper."""
        return ()

    def plainer(self, case: C) -> Sequence[C]:
        """As large, but with simpler alternatives. They bring different starts to one minimal case."""
        return ()

    def essence(self, case: C, *, last_call: bool = False) -> list[str]:
        """The traits that set it apart from the plainest case. They name a finding."""
        return []

    def typical(self, case: C) -> Sequence[C]:
        """With the most ordinary operation in every call."""
        return ()

    def bare_calls(self, case: C) -> Sequence[C]:
        """Each call by itself, with nothing that uses its result."""
        return ()


class GraphFamily(Family[Program]):
    """A family whose record is the program itself. It only has to draw them, and say what their calls mean."""

    record = Program
    _adapter = TypeAdapter(Program)

    @abstractmethod
    def programs(self, space: Space) -> st.SearchStrategy[Program]: ...

    @abstractmethod
    def meaning(self, call: Collective, exchange: Exchange) -> None: ...

    def cases(self, space: Space) -> st.SearchStrategy[Subject]:
        return self.programs(space).map(only_applicable()(self.subject))

    def subject(self, case: Program) -> Subject:
        states, source = evaluate(case, self.meaning), emit(case)
        found, spec = traits(case, states, source), self._adapter.dump_python(case, mode="json", exclude_defaults=True)
        op, dtype, telling = case.calls[-1].op, case.rounds[0].tensors[0].dtype, "empty" not in found[-1]
        covers = found[-1] if telling else frozenset({"empty"})
        expected, steps = expectation(case, states), partial(plain_steps, case, states[0])
        return Subject(self.name, case, spec, op, source, expected, found, dtype, covers, telling, plain_steps=steps)

    def essence(self, case: Program, *, last_call: bool = False) -> list[str]:
        calls = case.calls[-1:] if last_call else case.calls
        found = size_traits(case.world_size, len(case.calls)).union(
            *(call_traits("", c.shape, c.options) for c in calls)
        )
        return sorted(found - {"op="})

    def smaller(self, case: Program) -> Sequence[Program]:
        return list(smaller(case, evaluate(case, self.meaning)[0]))
