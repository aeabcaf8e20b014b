"""A user's own file as a program. Its reference is its `expected`, or else what eager gives."""

import ast
import symtable
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from harness._errors import ConformError
from harness._judge.compare import unpack
from harness._render.program import Expected, Program, Role
from harness._run.outcome import Outcome
from harness._userfile import read_python

# The defaults of torch.testing.assert_close, as (rtol, atol).
_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
    torch.complex64: (1.3e-6, 1e-5),
    torch.complex128: (1e-7, 1e-7),
}

_ADAPTER = """
def each_call(rank, device):
    import torch
    torch.manual_seed(rank)
    made = inputs(rank, {world_size}, device)
    yield made if isinstance(made, (list, tuple)) else [made]

def observe(program, rank, device, *arguments):
    result = program(*arguments)
    return {{**_leaves("result", result), **_gradients(result, arguments)}}
"""
_EXPECTED_ADAPTER = """
def each_call(rank, device):
    yield []

def observe(program, rank, device):
    return _leaves("result", expected(rank, {world_size}))
"""


class _Shown(str):
    """A value that is known only by its repr."""

    def __repr__(self) -> str:
        return str(self)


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


def with_reference(program: Program, stated: Outcome | None, eager: Outcome | None) -> Program:
    """Results come from `stated` if there is one; gradients always come from eager."""
    expected = []
    for rank in range(program.world_size):
        seen: Mapping[str, Any] = eager.replies[rank]["calls"][0] if eager else {}
        if stated:
            gradients = {name: value for name, value in seen.items() if not name.startswith("result")}
            seen = {**stated.replies[rank]["calls"][0], **gradients}
        expected.append([{name: _expect(name, value) for name, value in seen.items()}])
    return replace(program, expected=expected, open_ended=eager is None)


def _expect(name: str, value: Any) -> Expected:
    role: Role = "result" if name.startswith("result") else "gradient"
    if isinstance(value, str):
        return Expected(_Shown(value), role)
    tensor = unpack(value)
    return Expected(tensor, role, *_TOLERANCES.get(tensor.dtype, (0.0, 0.0)))
