"""A program's local steps alone, on plain tensors. What a device cannot compute so is no fault of a collective."""

from collections.abc import Iterator
from textwrap import indent

import torch

from harness._program.forms import Source
from harness._program.graph import Program
from harness._program.nodes import Step, uses
from harness._program.state import State

_TEXT = """
program = None

def each_round(rank, device):
    yield []

def observe(program, rank, device):
{body}
    return {{}}
"""


def plain_steps(program: Program, state: State) -> Source | None:
    """Each on ones of the shapes and dtypes that the oracle's `state` has for its operands. None if it has no step."""
    steps = [node for node in program.rounds[0].nodes if isinstance(node, Step) and node.kind != "list"]
    lines = [line for step in steps for line in _alone(step, state.scopes[step.ranks[0]])]
    return Source(_TEXT.format(body=indent("\n".join(lines), "    ")), program.world_size) if lines else None


def _alone(step: Step, scope: dict[str, object]) -> Iterator[str]:
    for name in (name for name in dict.fromkeys(uses(step)) if name in scope):
        if isinstance(value := scope[name], torch.Tensor):
            gradient = ".requires_grad_().clone()" if value.requires_grad else ""
            yield f"{name} = tensor([1], {value.dtype}, device, {tuple(value.shape)}){gradient}"
        else:
            yield f"{name} = {value!r}"
    yield f"result = {step.expression}"
    yield "if result.requires_grad: result.backward(torch.ones_like(result))"
