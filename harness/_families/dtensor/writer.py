"""A case as source: on DTensors for the workers, or on whole tensors as one process would run it."""

import ast
from collections.abc import Sequence
from functools import lru_cache
from textwrap import indent

import torch

from harness._families.dtensor.case import Call, Case, Operand
from harness._families.dtensor.placements import as_code
from harness._program.forms import Source
from harness._program.values import literal

_IMPORTS = {
    "F.": "import torch.nn.functional as F",
    "placed(": "from torch.distributed.tensor import DTensor, Partial, Replicate, Shard",
    "loss_parallel(": "from torch.distributed.tensor.parallel import loss_parallel",
}
_MOVES = ("redistribute", "to_local", "full_tensor")


class _OnOneProcess(ast.NodeTransformer):
    """What only moves a tensor leaves it as it is."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id == "loss_parallel":
            return ast.parse("torch.enable_grad()", mode="eval").body
        if isinstance(node.func, ast.Attribute) and node.func.attr == "from_local":
            return node.args[0]
        if not (isinstance(node.func, ast.Attribute) and node.func.attr in _MOVES):
            return node
        casts = [each.value for each in node.keywords if each.arg == "forward_dtype"]
        return ast.Call(ast.Attribute(node.func.value, "to"), casts, []) if casts else node.func.value


def moves_tensors(call: Call) -> bool:
    return any(f".{name}(" in call.code for name in _MOVES)


@lru_cache(4096)
def statements(call: Call, result: str, whole: bool) -> str:
    tree = ast.parse(call.code)
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id == "to":
            node.id = f"[{as_code(call.to)}]"
    *lines, last = (_OnOneProcess().visit(tree) if whole else tree).body
    ending = (
        [f"{result} = {ast.unparse(last)}"] if isinstance(last, ast.Expr) else [ast.unparse(last), f"{result} = None"]
    )
    return "\n".join([*map(ast.unparse, lines), *ending])


def _function(case: Case, *, whole: bool) -> str:
    body = [statements(call, f"y{at}", whole) for at, call in enumerate(case.calls)]
    text = "\n".join([*body, f"return y{len(body) - 1}"])
    return f"def program({', '.join(_names(case))}):\n{indent(text, '    ')}\n"


def numbers(operand: Operand) -> list[float] | list[int] | list[bool]:
    if operand.is_float:
        return [float(each) for each in operand.values.split()]
    integers = [int(each) for each in operand.values.split()]
    return [bool(each) for each in integers] if operand.dtype == "bool" else integers


def source(case: Case, incoming: Sequence[tuple[str, Operand]], *, whole: bool) -> Source:
    """`incoming` has a gradient for some of the results, by name."""
    names, gradients = _names(case), [f"g{at}" for at in range(len(incoming))]
    made = [_made(each, whole) for each in (*case.operands, *(operand for _, operand in incoming))]
    ranks = literal(torch.arange(case.world_size).view(case.mesh).tolist()).replace("[", "(").replace("]", ",)")
    setup = [f"on = mesh(device, {ranks})"] * (not whole)
    setup += [f"{name} = {text}" for name, text in zip(names + gradients, made, strict=True)]
    observing = [f'seen = leaves("result", program({", ".join(names)}))']
    if incoming:
        leaves = [name for name, operand in zip(names, case.operands, strict=True) if operand.grad]
        results = ", ".join(f'seen["{name}"]' for name, _ in incoming)
        observing.append(f"seen |= gradients([{results}], [{', '.join(gradients)}], {_by_name(leaves)})")
    observing.append(f"return local_parts(seen | {_by_name(names)})")
    program, every = _function(case, whole=whole), ", ".join(names + gradients)
    parts = [
        "def each_round(rank, device):\n" + indent("\n".join([*setup, f"yield [{every}]"]), "    ") + "\n",
        program,
        f"def observe(program, rank, device, {every}):\n" + indent("\n".join(observing), "    ") + "\n",
    ]
    imports = "".join(f"{line}\n" for used, line in _IMPORTS.items() if any(used in part for part in parts))
    return Source("\n".join([imports, *parts]), case.world_size, program, traceable=False)


def _names(case: Case) -> list[str]:
    return [f"x{at}" for at in range(len(case.operands))]


def _by_name(names: Sequence[str]) -> str:
    return f"dict({', '.join(f'{name}={name}' for name in names)})"


def _made(operand: Operand, whole: bool) -> str:
    text = f"tensor({literal(numbers(operand))}, torch.{operand.dtype}, device, {operand.shape})"
    return (
        text if whole else f"placed({text}, on, {as_code(operand.placements)})"
    ) + ".requires_grad_()" * operand.grad
