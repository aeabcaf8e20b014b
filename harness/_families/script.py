"""The family of `conform check`: a user's own file, held to its `expected` or else to eager."""

import ast
import symtable
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from hypothesis import strategies as st

from harness._errors import ConformError, TaskError
from harness._families.base import Family, NoReference, Space
from harness._families.subject import Subject
from harness._judge.errors import raised
from harness._judge.reference import from_reference, why_incomparable
from harness._judge.verdict import Judgement, as_reported, judge
from harness._modes import EAGER
from harness._program.forms import Expectation, Source
from harness._settings import Plan
from harness._userfile import read_python
from harness._worker.outcome import Outcome
from harness._worker.wire import PEER_GONE

_ADAPTER = """
def each_round(rank, device):
    import torch
    torch.manual_seed(rank)
    made = _defined_memory(lambda: inputs(rank, {world_size}, device))
    yield made if isinstance(made, (list, tuple)) else [made]

def observe(program, rank, device, *arguments):
    return _effects(program(*arguments), arguments)
"""
# The workers evaluate the file's `expected`, since it may need their torch.
_EXPECTED_ADAPTER = """
def each_round(rank, device):
    yield []

def observe(program, rank, device):
    return _flatten("result", expected(rank, {world_size}))
"""


@dataclass(frozen=True)
class Script:
    file: str
    source: str
    world_size: int


class Scripts(Family[Script]):
    name, record, searched = "script", Script, False

    def cases(self, space: Space) -> st.SearchStrategy[Subject]:
        return st.nothing()

    def smaller(self, case: Script) -> Sequence[Script]:
        return ()

    def given(self, plan: Plan) -> Sequence[Script]:
        sources = {path: _read(path) for path in (Path(name).resolve() for name in plan.options.files)}
        if len({path.stem for path in sources}) < len(sources):
            raise ConformError("two of these files have the same name, which their results go by; rename one")
        return [Script(str(path), source, size) for size in plan.world_sizes for path, source in sources.items()]

    def subject(self, case: Script, adapter: str = _ADAPTER) -> Subject:
        """It expects nothing until it is `referenced`."""
        size = case.world_size
        source = Source(case.source + adapter.format(world_size=size), size, path=case.file, traceable=False)
        nothing = Expectation([[{}]] * size, from_oracle=False)
        return Subject(self.name, case, asdict(case), Path(case.file).stem, source, nothing)

    def referenced(self, subject: Subject, plan: Plan, trial: Callable[[Subject, str], Judgement]) -> Subject:
        case, stated = subject.case, None
        if _defines(case.source, "expected"):
            evaluated = trial(self.subject(case, _EXPECTED_ADAPTER), EAGER)
            if not _returned(evaluated):
                raise _unusable(case, plan, evaluated)
            stated = evaluated.outcome
        eager = trial(subject, EAGER)
        if eager.verdict == "unknown":
            raise _unusable(case, plan, eager)
        if stated or _returned(eager):
            expected = _best_reference(case.world_size, stated, eager)
            if problem := why_incomparable(expected):
                raise TaskError(f"{case.file}: {problem}")
            return replace(subject, expected=expected)
        if eager.verdict != "error":
            raise NoReference(EAGER, eager)
        ranks = tuple(rank for rank, error in raised(eager.outcome).items() if not PEER_GONE.search(error["message"]))
        expected = replace(
            subject.expected, must_reject=f"a call that eager rejects ({eager.message})", rejecting=ranks
        )
        invalid = replace(subject, expected=expected)
        if all(as_reported(expected, mode, trial(invalid, mode)).verdict == "pass" for mode in plan.modes):
            raise TaskError(f"{case.file} raises in every mode ({eager.message}); fix it, or give it an `expected`")
        return invalid


def _read(path: Path) -> str:
    """The file's text, less any `if __name__ == "__main__"` block, which a repro must not run."""
    source = read_python(path)
    lines = source.split("\n")
    for node in ast.parse(source).body:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
            lines[node.lineno - 1 : node.end_lineno] = [""] * ((node.end_lineno or 0) - node.lineno + 1)
    for name in ("inputs", "program"):
        if not _defines(source, name):
            raise ConformError(f"{path} defines no `{name}` function; see docs/check.md for what it needs")
    return "\n".join(lines).rstrip() + "\n"


def _defines(source: str, name: str) -> bool:
    table = symtable.symtable(source, "program", "exec")
    return name in table.get_identifiers() and (table.lookup(name).is_assigned() or table.lookup(name).is_imported())


def _best_reference(world_size: int, stated: Outcome | None, eager: Judgement) -> Expectation:
    """Eager is a reference for the rest only if its results are right."""
    if stated:
        results_only = from_reference(world_size, stated, None)
        if not _returned(eager) or judge(results_only, eager.outcome, needs_graph=False).verdict != "pass":
            return results_only
    return from_reference(world_size, stated, eager.outcome)


def _returned(judgement: Judgement) -> bool:
    """With no reference yet, a program that returns anything is judged wrong."""
    return judgement.verdict in ("pass", "wrong")


def _unusable(case: Script, plan: Plan, judgement: Judgement) -> TaskError:
    if judgement.outcome.oversized:
        return TaskError(f"{case.file}: {judgement.message}; return less, or use smaller inputs")
    cause = judgement.message.removeprefix("the arguments could not be built: ")
    return TaskError(f"{case.file} failed on import, or in `inputs` or `expected` ({cause}); fix it for {plan.python}")
