"""The oracle: a program run for all ranks in one process, on plain tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from harness._program.emit import compiling_ranks
from harness._program.forms import Expectation, Expected
from harness._program.graph import Graph, Program, observed
from harness._program.lineage import Lineage
from harness._program.nodes import Collective, Drawn, Refusal
from harness._program.prelude import leaves
from harness._program.state import Exchange, State, shares_storage

# What a call computes: it reads its operands from the exchange, and leaves its results there.
Meaning = Callable[[Collective, Exchange], None]

_LAYOUT_REFUSAL = Refusal(
    "this memory layout is refused",
    r"must be contiguous|to be contiguous|non-?contiguous|non-overlapping and dense|is_contiguous"
    r"|more than one element of the written-to tensor|last dimension with stride 1",
)


def evaluate(program: Program, meaning: Meaning) -> list[State]:
    """The variables after each round. Raises Inapplicable if one has no exact value."""
    return [_round(graph, State(program.world_size), meaning) for graph in program.rounds]


def _round(graph: Graph, state: State, meaning: Meaning) -> State:
    for node in graph.nodes:
        if isinstance(node, Collective):
            meaning(node, state.exchange(node.ranks))
        else:
            state.apply(node)
    return backpropagate(graph, state)


def backpropagate(graph: Graph, state: State) -> State:
    """One backward pass over all ranks' results, where each worker makes its own."""
    pairs = [(state.scopes[r][out.name], state.scopes[r][seed]) for out, seed in graph.seeds for r in out.ranks]
    if live := [pair for pair in pairs if pair[0].requires_grad]:
        torch.autograd.backward([result for result, _ in live], [seed for _, seed in live])
    return state


def expectation(program: Program, states: Sequence[State]) -> Expectation:
    rounds = [_expected(graph, state) for graph, state in zip(program.rounds, states, strict=True)]
    calls = program.calls
    passed = (tensor for state in states for exchange in state.exchanges for tensor in exchange.passed)
    refusals = [refusal for call in calls for refusal in call.refusals]
    refusals += [] if all(tensor.is_contiguous() for tensor in passed) else [_LAYOUT_REFUSAL]
    return Expectation(
        values=list(zip(*rounds, strict=True)),
        ops=tuple(call.op for call in calls),
        must_reject=next((call.must_reject for call in reversed(calls) if call.must_reject), ""),
        rejecting=tuple(sorted({rank for call in calls for rank in call.rejecting})),
        refusals=tuple(dict.fromkeys(refusals)),
        uncompiled=frozenset(program.everyone) - compiling_ranks(program),
    )


def _expected(graph: Graph, state: State) -> list[dict[str, Expected | None]]:
    """By rank."""
    roles, lineage = observed(graph), Lineage(graph, state)
    wide = any(isinstance(node.fill, Drawn) and node.fill.wide for node in graph.tensors)
    moves_only = wide and not any(call.reduction for call in graph.calls)
    # Each of a sum's terms may be scaled, and so rounded, before it is added.
    average = (len(state.scopes) + 1) * torch.finfo(state.inexact[0].dtype).eps if state.inexact else 0.0
    by_rank: list[dict[str, Expected | None]] = [{} for _ in state.scopes]
    for rank, (scope, expected) in enumerate(zip(state.scopes, by_rank, strict=True)):
        unspecified = [scope[name] for holder, name in state.unspecified if holder == rank]
        for expression, role in roles.items():
            name, _, attribute = expression.removesuffix("'s metadata").partition(".")
            value: Any = "" if role == "metadata" else scope.get(name)
            if attribute:
                part = getattr(value, attribute)
                value = torch.zeros_like(value) if part is None and role == "gradient" else part
            for key, leaf in leaves(expression, value).items():
                makers = lineage.makers(rank, name, leaf, gradient=role == "gradient")
                if not isinstance(leaf, torch.Tensor):
                    expected[key] = Expected(leaf, role, makers=makers)
                elif shares_storage(leaf, unspecified):
                    expected[key] = None
                else:
                    own, written = role, shares_storage(leaf, state.written)
                    if role in ("input", "storage"):
                        own = "input" if not written else "result" if role == "input" else "storage"
                    rounded = shares_storage(leaf, state.inexact) or (role == "gradient" and name in roles)
                    expected[key] = Expected(leaf.detach(), own, average * rounded, signed=moves_only, makers=makers)
    return by_rank
