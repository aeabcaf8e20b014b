"""What the families of `conform check` share: a user's file is the case, and nothing about it is drawn or shrunk."""

import ast
import json
import symtable
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from hypothesis import strategies as st

from harness._errors import ConformError
from harness._families.base import Family, Space
from harness._families.stored import Own, Refused, shown
from harness._families.subject import Subject
from harness._judge.verdict import Judgement
from harness._modes import EAGER
from harness._settings import Plan
from harness._userfile import read_python

C = TypeVar("C")
Trial = Callable[[Subject, str], Judgement]

_NEEDS = {"script": ("inputs", "program"), "training": ("model", "batch", "loss", "parallelize")}


class NoReference(Exception):
    """The run that was to give the expected values failed, which is the case's verdict."""

    def __init__(self, mode: str, judgement: Judgement) -> None:
        self.mode, self.judgement = mode, judgement


class FileFamily(Family[C]):
    searched = False

    def cases(self, space: Space) -> st.SearchStrategy[Subject]:
        return st.nothing()

    def smaller(self, case: C) -> Sequence[C]:
        return ()

    def given(self, plan: Plan) -> Sequence[C]:
        return ()

    def referenced(self, subject: Subject, plan: Plan, trial: Trial) -> Subject:
        """With what only the workers can compute. Raises NoReference, or TaskError."""
        return subject

    def examine(self, subject: Subject, mode: str, trial: Trial) -> Judgement:
        """The verdict on a subject that is `referenced`. Raises TaskError."""
        return trial(subject, mode)

    def watch(self, subject: Subject, mode: str, seen: Judgement, trial: Trial) -> Judgement:
        """Again, and with more to say of where it goes wrong if that can be had."""
        return self.examine(subject, mode, trial)

    def is_refereed(self, subject: Subject, judgement: Judgement) -> bool:
        """False if all that is known is that a mode differs from eager."""
        return True

    def own_files(self, plan: Plan) -> dict[str, str]:
        """The text of this family's files, by path."""
        sources = read_all(plan.options.files)
        return {path: source for path, source in sources.items() if _kind(Path(path), source) == self.name}

    def named(self, stored: str, own: Own) -> tuple[str, str]:
        """The path and the text of the user's file that has a stored one's name. The stored text never runs."""
        for path, source in own.files.items():
            if Path(path).name == Path(stored).name and _kind(Path(path), source) == self.name:
                return path, source
        raise Refused(
            f"is of the {self.name} file {shown(stored)}, and a run folder's copy of it never runs; "
            "if you trust that file, give --file with the path of your copy, under the same name"
        )


def read_all(names: Sequence[str]) -> dict[str, str]:
    """By path."""
    sources = {path: read(path) for path in (Path(name).resolve() for name in names)}
    if len({path.stem for path in sources}) < len(sources):
        raise ConformError("two of these files have the same name, which their results go by; rename one")
    return {str(path): source for path, source in sources.items()}


def read(path: Path) -> str:
    """The file's text, less any `if __name__ == "__main__"` block, which a repro must not run."""
    source = read_python(path)
    lines = source.split("\n")
    for node in ast.parse(source).body:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
            lines[node.lineno - 1 : node.end_lineno] = [""] * ((node.end_lineno or 0) - node.lineno + 1)
    return "\n".join(lines).rstrip() + "\n"


def _kind(path: Path, source: str) -> str:
    lacking = {kind: [name for name in names if not defines(source, name)] for kind, names in _NEEDS.items()}
    kind = min(lacking, key=lambda kind: len(lacking[kind]) / len(_NEEDS[kind]))
    star = any(isinstance(node, ast.ImportFrom) and node.names[0].name == "*" for node in ast.parse(source).body)
    if lacking[kind] and not (star and kind == "training"):
        raise ConformError(f"{path} defines no `{lacking[kind][0]}` function; see docs/check.md for what it needs")
    return kind


def defines(source: str, name: str) -> bool:
    table = symtable.symtable(source, "program", "exec")
    return name in table.get_identifiers() and (table.lookup(name).is_assigned() or table.lookup(name).is_imported())


def probed(subject: Subject, probe: str, trial: Trial, mode: str = EAGER) -> Judgement:
    """Only its outcome means anything. `_worker/user_probes.py` has the probes."""
    return trial(replace(subject, source=replace(subject.source, probe=probe)), mode)


def answers(judgement: Judgement) -> list[list[Any]]:
    """What a probe said, by rank and then by round."""
    replies = (reply for _, reply in sorted(judgement.outcome.replies.items()))
    return [[json.loads(each["answer"]) for each in reply["rounds"]] for reply in replies]
