"""A user's own file as a program."""

import ast
import symtable
from dataclasses import replace
from pathlib import Path

from harness._errors import ConformError
from harness._render.program import Program
from harness._userfile import read_python

_ADAPTER = """
def each_call(rank, device):
    import torch
    torch.manual_seed(rank)
    made = _defined_memory(lambda: inputs(rank, {world_size}, device))
    yield made if isinstance(made, (list, tuple)) else [made]

def observe(program, rank, device, *arguments):
    return _effects(program(*arguments), arguments)
"""
_EXPECTED_ADAPTER = """
def each_call(rank, device):
    yield []

def observe(program, rank, device):
    return _flatten("result", expected(rank, {world_size}))
"""


def read_source(path: Path) -> str:
    """The file's text, less any `if __name__ == "__main__"` block, which a repro must not run."""
    source = read_python(path)
    tree = ast.parse(source)
    lines = source.split("\n")
    for node in tree.body:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
            lines[node.lineno - 1 : node.end_lineno] = [""] * ((node.end_lineno or 0) - node.lineno + 1)
    for name in ("inputs", "program"):
        if not _defines(source, name):
            raise ConformError(f"{path} defines no `{name}` function; see docs/check.md for what it needs")
    return "\n".join(lines).rstrip() + "\n"


def _defines(source: str, name: str) -> bool:
    table = symtable.symtable(source, "program", "exec")
    return name in table.get_identifiers() and (table.lookup(name).is_assigned() or table.lookup(name).is_imported())


def unjudged(path: Path, source: str, world_size: int) -> Program:
    """The program before its reference is known."""
    return Program(
        op=path.stem,
        text=source + _ADAPTER.format(world_size=world_size),
        world_size=world_size,
        spec={"file": str(path), "source": source, "world_size": world_size},
        expected=[[{}]] * world_size,
        traceable=False,
        path=str(path),
    )


def expectation_program(program: Program) -> Program | None:
    """Evaluates the file's `expected` in the workers, since it may need their torch."""
    source = program.spec["source"]
    if not _defines(source, "expected"):
        return None
    return replace(program, text=source + _EXPECTED_ADAPTER.format(world_size=program.world_size))
