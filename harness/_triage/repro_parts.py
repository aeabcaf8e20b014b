"""The helpers and imports that a repro's code uses, and no others."""

import ast
import re
import symtable
from collections.abc import Iterator
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
_HELPER_FILES = (
    "_program/prelude.py",
    "_program/shards.py",
    "_backends/replicas.py",
    "_worker/user_values.py",
    "_worker/flight.py",
    "_judge/order.py",
)
_STANDARD = (
    *("base64", "collections", "contextlib", "enum", "faulthandler", "functools", "os", "pickle", "re", "socket"),
    *("sys", "tempfile", "threading", "time", "types", "zlib"),
)
_BY_NAME = {
    "funcol": "import torch.distributed._functional_collectives as funcol",
    "nn": "import torch.distributed.nn.functional as nn",
    "checkpoint": "from torch.utils.checkpoint import checkpoint",
    "DeviceMesh": "from torch.distributed.device_mesh import DeviceMesh",
}
_FOR_THEIR_EFFECT = {
    "c10d_functional": _BY_NAME["funcol"],
    "dist.functional_collectives.": "import torch.distributed.functional_collectives",
}


def free_names(code: str) -> set[str]:
    """The globals that it reads and does not bind."""
    module = symtable.symtable(code, "repro.py", "exec")
    bound = {each.get_name() for each in module.get_symbols() if each.is_assigned() or each.is_imported()}
    return set(_globals_read(module)) - bound


def _globals_read(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced())
    for child in table.get_children():
        yield from _globals_read(child)


def imports(code: str) -> str:
    names = free_names(code)
    lines = [
        f"import {', '.join([*(name for name in _STANDARD if name in names), 'torch'])}, torch.distributed as dist"
    ]
    if from_math := [name for name in ("inf", "nan", "prod") if name in names]:
        lines.append(f"from math import {', '.join(from_math)}")
    lines += [line for name, line in _BY_NAME.items() if name in names]
    lines += [line for text, line in _FOR_THEIR_EFFECT.items() if text in code]
    return "\n".join(dict.fromkeys(lines)) + "\n"


def helpers(names: set[str]) -> str:
    """Those with these names, and those that they use."""
    found, last = "", None
    while found != last:
        names = names | free_names(found)
        found, last = "\n".join(text for name, text in _functions().items() if name in names), found
    return found


def made_private(code: str) -> str:
    """With an underscore before each helper's name, which keeps them apart from a user's names."""
    return re.sub(rf"(?<![\w.])({'|'.join(_functions())})\(", r"_\1(", code)


class _Unannotated(ast.NodeTransformer):
    def visit_arg(self, node: ast.arg) -> ast.arg:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.Assign | None:
        return ast.copy_location(ast.Assign([node.target], node.value), node) if node.value else None


@cache
def _functions() -> dict[str, str]:
    """The workers' helpers by name, without annotations that would need imports."""
    sources: dict[str, str] = {}
    for file in _HELPER_FILES:
        for node in ast.parse((_PACKAGE / file).read_text()).body:
            if isinstance(node, ast.FunctionDef):
                has_schema = any("custom_op" in ast.unparse(each) for each in node.decorator_list)
                sources[node.name] = ast.unparse(node if has_schema else _Unannotated().visit(node)) + "\n"
            elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
                sources[next(reversed(sources))] += ast.unparse(node) + "\n"
    return sources
