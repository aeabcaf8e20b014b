"""What a run was asked to test. The report holds its results to this, so that a run which judged none is not green."""

import ast
import difflib
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from harness._errors import ConformError
from harness._families.registry import Families
from harness._search.shares import Item, modes_for
from harness._session.tasks import Task
from harness._settings import Plan
from harness._store.records import Asked

_WORD = re.compile(r"(?!(?:and|or|not)(?![^\s()]))([^\s()]+)|[^\s()]+")


def check_spelling(plan: Plan, tasks: Sequence[Task], families: Families, entry_ids: Collection[str]) -> None:
    """A word of -k may name what this run leaves out, as in `not dataflow`, but it must name something."""
    targets = [target for family in families.values() for target in family.targets.values()]
    ops = sorted({target.op for target in targets} | {task.op for task in tasks})
    names = [*ops, *entry_ids, Path(plan.cases).name, *(name for task in tasks for name in task.keywords)]
    for word, _ in _words(plan.options.keyword):
        if not any(word.lower() in name.lower() for name in names):
            nearest = difflib.get_close_matches(word, {*ops, *(op.rpartition(".")[2] for op in ops)}, 1)
            hint = f"did you mean {nearest[0]}?" if nearest else "use part of an operation's name, such as all_gather"
            raise ConformError(f"-k: {word!r} selects nothing; {hint}")


def asked_of(plan: Plan, selected: Sequence[Task]) -> Iterator[Asked]:
    options, items = plan.options, [task.work for task in selected if isinstance(task.work, Item)]
    own = [task for task in selected if task.asked]
    if own and not options.doctor:  # else -k has selected only the examples of known faults
        modes = options.modes or {mode for item in items for mode in modes_for(item, plan)}
        yield from (Asked(key="mode", name=mode, among=[mode]) for mode in plan.modes if mode in modes)
        families = options.families or sorted({item.family for item in items})
        yield from (Asked(key="family", name=name, among=[name]) for name in families if not options.files)
    for word in (word for word, wanted in _words(options.keyword) if wanted):
        matching = [task for task in selected if any(word.lower() in name.lower() for name in task.keywords)]
        ops = sorted({task.op for task in matching if task.asked})
        if ops or not matching:
            yield Asked(key="op", name=word, among=[word] if word in ops else ops)


def _words(expression: str | None) -> list[tuple[str, bool]]:
    """Each with whether it selects, or else leaves out. An expression that does not parse is pytest's to refuse."""

    def walk(node: ast.AST, wanted: bool) -> Iterator[tuple[str, bool]]:
        if isinstance(node, ast.Constant):
            yield str(node.value), wanted
        for child in ast.iter_child_nodes(node):
            yield from walk(child, wanted != isinstance(node, ast.UnaryOp))

    quoted = _WORD.sub(lambda found: repr(found[1]) if found[1] else found[0], expression or "")
    try:
        return list(walk(ast.parse(quoted.strip()), True))
    except SyntaxError:
        return []
