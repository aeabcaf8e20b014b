"""Traits are short facts about a call, such as `form=stack` or `empty`. Entries, backends and the search go by them."""

from collections.abc import Iterable, Sequence
from math import prod

import torch

from harness._program.forms import Source
from harness._program.graph import Graph, Program
from harness._program.lineage import trace
from harness._program.nodes import Constant, Drawn, Shape, Value
from harness._program.state import Exchange, State
from harness._program.values import kind

_LARGE = 4096  # elements in one block
_INHERITED = {"strided", "gaps", "mixed_strides"}


def traits(program: Program, states: Sequence[State], source: Source, main: int = 0) -> list[frozenset[str]]:
    """By call; each has those of the whole program too. Shapes are those of round `main`."""
    graph = program.rounds[main]
    facts = {
        "ranks_differ": "rank = dist.get_rank()" in source.function or any(map(_arguments_differ, program.rounds)),
        "in_flight": any(call.in_flight for call in graph.calls),
        "breaks_graph": source.breaks_graph,
    }
    common = _holding(facts) | size_traits(program.world_size, len(graph.calls))
    common |= {each for node in graph.tensors if isinstance(node.fill, Drawn) for each in dtype_traits(node.dtype)}
    found = [common | call_traits(call.op, call.shape, call.options) for call in graph.calls]
    for each_round, state in zip(program.rounds, states, strict=True):
        for own, more in zip(found, _round_traits(each_round, state), strict=True):
            own |= more
    return [frozenset(each) for each in found]


def option_trait(name: str, value: Value) -> str:
    """Numbers count by sign only, so that `dim=-1` and `dim=-2` are one trait."""
    return f"{name}={('negative' if value < 0 else 'positive') if isinstance(value, int) else value}"


def size_traits(world_size: int, calls: int) -> set[str]:
    return _holding({"one_rank": world_size == 1, "many_ranks": world_size > 2, "several_calls": calls > 1})


def dtype_traits(name: str) -> set[str]:
    return {f"dtype={name}", f"kind={kind(getattr(torch, name))}"}


def shape_traits(shape: Shape) -> set[str]:
    edges = {"scalar": not shape, "empty": 0 in shape, "large": prod(shape) >= _LARGE, "unit_dim": 1 in shape}
    return _holding(edges | {"multi_dim": len(shape) > 1, "long": max(shape, default=0) > 2})


def call_traits(op: str, shape: Shape, options: Iterable[tuple[str, Value]]) -> set[str]:
    return {f"op={op}", *shape_traits(shape), *(option_trait(*option) for option in options)}


def _holding(facts: dict[str, bool]) -> set[str]:
    return {name for name, holds in facts.items() if holds}


def _arguments_differ(graph: Graph) -> bool:
    by_rank = any(isinstance(node, Constant) and node.source.endswith("[rank]") for node in graph.nodes)
    return by_rank or any(len(set(node.shapes)) > 1 for node in graph.tensors)


def _round_traits(graph: Graph, state: State) -> list[set[str]]:
    calls = graph.calls
    feeders = trace(graph)[1] if len(calls) > 1 else [{0}]
    found: list[set[str]] = []
    for at, (call, exchange) in enumerate(zip(calls, state.exchanges, strict=True)):
        repeated = at > 0 and (call.op, call.shape) == (calls[at - 1].op, calls[at - 1].shape)
        own = _holding({"untraced": not call.traced, "lone_member": len(call.ranks) == 1, "repeated": repeated})
        own |= {"reduces", f"reduction={call.reduction}"} if call.reduction else set()
        # A real result may keep strides that the oracle's does not.
        own |= _INHERITED & set().union(*found) if len(feeders[at]) > 1 else set()
        found.append(own | _stride_traits(exchange) | {f"ndim={len(call.shape)}"})
    return found


def _stride_traits(exchange: Exchange) -> set[str]:
    found: set[str] = set()
    for tensors in exchange.operands.values():
        if not all(tensor.is_contiguous() for tensor in tensors):
            orders = [tuple(sorted(range(t.dim()), key=t.stride().__getitem__, reverse=True)) for t in tensors]
            dense = all(t.permute(order).is_contiguous() for t, order in zip(tensors, orders, strict=True))
            found |= _holding({"strided": True, "gaps": not dense})
            found |= _holding({"mixed_strides": len({tensor.stride() for tensor in tensors}) > 1})
            found |= _holding({"mixed_order": "gaps" not in found and len(set(orders)) > 1})
    return found
