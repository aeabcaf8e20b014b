"""What is read back after one call of a program, and the oracle's value for each part of it."""

import re
from dataclasses import dataclass
from typing import Any

import torch

from harness._render import values
from harness._render.draft import Draft, Variable
from harness._render.layouts import CONTIGUOUS, layouts_for
from harness._render.lineage import shares_storage
from harness._render.program import Expected, Role
from harness._worker.prelude import leaves


@dataclass(frozen=True)
class Observation:
    draft: Draft
    body_names: set[str]
    parameters: list[str]  # of `program`
    lines: list[str]  # the body of `observe`, after the lines that run outside the program
    late: str  # a statement to run first
    expected: list[dict[str, Expected | None]]  # by rank


def observe(draft: Draft, late: bool) -> Observation:
    weighted = _apply_weights(draft) if draft.grad == "weights" else []
    outputs = [v for v in draft.returned if draft.watched.get(v.name) != "return"]
    fresh = [v for v in outputs if v.name not in draft.arguments and v.ranks == draft.everyone]
    shown: dict[str, tuple[str, Role]] = {}  # name -> (expression, role); results first, so they are waited for
    for variable in draft.returned:
        shown[variable.name] = variable.name, "result" if variable in outputs else "return"
    if fresh:
        _vary_reading(draft, fresh[0], shown)
    for expression, role in draft.watched.items():
        shown.setdefault(expression, (expression, role))

    words = {word for line in draft.body for word in re.findall(r"[\w]+", line.source)}
    words |= {variable.name for variable in draft.returned}
    made_outside = [name for line in draft.outside for name in assigned_names(line.source)]
    parameters = [name for name in dict.fromkeys([*draft.arguments, *made_outside]) if name in words]
    call = f"program({', '.join(parameters)})"
    returned = returned_names(draft)
    lines = [f"[{', '.join(returned)}] = {call}" if returned else call]
    if draft.grad != "none":
        lines += _backward(draft, weighted if draft.grad == "weights" else outputs)
        shown |= {f"{leaf}.grad": (f"{leaf}.grad", "gradient") for leaf in draft.leaves}
    lines.append(f"return {{{', '.join(_entry(draft, name, source) for name, (source, _) in shown.items())}}}")
    tensors = [name for name in draft.arguments if isinstance(draft.scopes[0][name], torch.Tensor)]
    wait = f"arrive_late({', '.join(['device', *tensors])})" if late else ""
    expected = [_expected(draft, rank, shown) for rank in draft.everyone]
    return Observation(draft, words, parameters, lines, wait and f"if rank == {draft.odd_rank}: {wait}", expected)


def returned_names(draft: Draft) -> list[str]:
    return list(dict.fromkeys(variable.name for variable in draft.returned))


def assigned_names(statement: str) -> list[str]:
    target = re.match(r"([\w\[\], ]+) = ", statement)
    return re.findall(r"\w+", target[1]) if target else []


def _entry(draft: Draft, name: str, source: str) -> str:
    if any(isinstance(scope.get(name), list) for scope in draft.scopes):
        return f'**leaves("{name}", {name})'
    return f'"{name}": {source}'


def _vary_reading(draft: Draft, variable: Variable, shown: dict[str, tuple[str, Role]]) -> None:
    """Read one result through another path, or compare its traced metadata with the real."""
    name = variable.name
    readers = ["tensor", "metadata"]
    if draft.grad == "none":
        readers.append("tolist")
        readers += ["numpy"] if draft.dtype != torch.bfloat16 and values.kind(draft.dtype) != "float8" else []
    reader = draft.choices.choose("read", readers, 0.25)
    if reader == "tolist":
        shown[name] = f"torch.tensor({name}.tolist(), dtype={name}.dtype).view({name}.shape)", "result"
    elif reader == "numpy":
        draft.requires.append("numpy")
        shown[name] = f"torch.tensor({name}.cpu().numpy())", "result"
    elif reader == "metadata":
        draft.emit(f"traced = {name}.shape, {name}.dtype, {name}.stride()", draft.everyone)
        draft.returned.append(Variable("traced", draft.everyone))
        shown[f"{name}'s metadata"] = f"misprediction(traced, {name})", "metadata"


def _apply_weights(draft: Draft) -> list[Variable]:
    """Make it a training graph: scale each result by a weight that needs a gradient."""
    weighted = []
    for index, variable in enumerate(draft.returned):
        name, ranks = variable.name, variable.ranks
        if draft.watched.get(name) == "return" or any((rank, name) in draft.unspecified for rank in ranks):
            continue
        if any(shares_storage(tensor, draft.inexact) for tensor in draft.tensors(name, ranks)):
            continue
        weight = _like(draft, "weight", variable, CONTIGUOUS, leaf=True)
        scaled = draft.compute("z", f"{name} * {weight}", ranks, arithmetic=True)
        draft.lineage.origins |= {weight: name, scaled: name}
        draft.returned[index] = Variable(scaled, ranks)
        weighted.append(draft.returned[index])
    return weighted


def _shapes(draft: Draft, variable: Variable) -> list[tuple[int, ...]]:
    holders = [rank if rank in variable.ranks else variable.ranks[0] for rank in draft.everyone]
    return [tuple(draft.scopes[rank][variable.name].shape) for rank in holders]


def _like(draft: Draft, stem: str, variable: Variable, layout: str, *, leaf: bool = False) -> str:
    fill: list[list[values.Number]] = [[1 + (rank + at * at) % 3 for at in range(5)] for rank in draft.everyone]
    return draft.tensor(stem, _shapes(draft, variable), [layout] * draft.world_size, fill=fill, leaf=leaf)


def _backward(draft: Draft, outputs: list[Variable]) -> list[str]:
    """One backward pass over all ranks' outputs in the oracle; one per rank in the program."""
    if not outputs:
        return []
    seeds = []
    for variable in outputs:
        layouts = layouts_for(_shapes(draft, variable), expanded=True)
        seeds.append(_like(draft, "grad", variable, draft.choices.choose("grad_layout", layouts, 0.3)))
    pairs = [
        (draft.scopes[rank][variable.name], draft.scopes[rank][seed])
        for variable, seed in zip(outputs, seeds, strict=True)
        for rank in variable.ranks
    ]
    for scope in draft.scopes:
        for leaf in draft.leaves:
            draft.bound_gradient(scope[leaf])
    live = [pair for pair in pairs if pair[0].requires_grad]
    torch.autograd.backward([output for output, _ in live], [seed for _, seed in live])
    listed = ", ".join(f"({variable.name}, {seed})" for variable, seed in zip(outputs, seeds, strict=True))
    return [f"backward([{listed}], [{', '.join(draft.leaves)}])"]


def _expected(draft: Draft, rank: int, shown: dict[str, tuple[str, Role]]) -> dict[str, Expected | None]:
    expected: dict[str, Expected | None] = {}
    unspecified = [draft.scopes[rank][name] for holder, name in draft.unspecified if holder == rank]
    moves_only = draft.wide and not draft.reduces
    # Each of a sum's terms may be scaled, and so rounded, before it is added.
    average = (draft.world_size + 1) * torch.finfo(draft.dtype).eps if draft.inexact else 0.0
    for name, (_, role) in shown.items():
        variable, _, attribute = name.partition(".")
        value: Any = "" if role == "metadata" else draft.scopes[rank].get(variable)
        if attribute == "grad":
            value = torch.zeros_like(value) if value.grad is None else value.grad
        elif attribute:
            value = getattr(value, attribute)
        for key, leaf in leaves(name, value).items():
            makers = _makers(draft, rank, variable.removesuffix("'s metadata"), leaf, role)
            if not isinstance(leaf, torch.Tensor):
                expected[key] = Expected(leaf, role, makers=makers)
                continue
            if shares_storage(leaf, unspecified):
                expected[key] = None
                continue
            written = shares_storage(leaf, draft.written)
            own: Role = role if role not in ("input", "storage") else "input"
            if written and own == "input":
                own = "result" if role == "input" else "storage"
            rounded = shares_storage(leaf, draft.inexact) or (role == "gradient" and draft.grad == "inputs")
            expected[key] = Expected(leaf.detach(), own, average if rounded else 0.0, signed=moves_only, makers=makers)
    return expected


def _makers(draft: Draft, rank: int, name: str, value: object, role: Role) -> tuple[int, ...]:
    if origin := draft.lineage.origins.get(name):  # ranks may differ in which calls they gave it to
        name, value = origin, draft.scopes[rank].get(origin)
    return draft.lineage.makers(name, value, draft.written, gradient=role == "gradient")
