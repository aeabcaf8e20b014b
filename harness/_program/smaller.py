"""Programs with fewer nodes. An edit may leave one that has no exact result, which evaluating it then says."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from harness._program.graph import Graph, Program
from harness._program.nodes import VARIABLE, Alias, Argument, Collective, Node, Step, defines, uses
from harness._program.state import State, shares_storage


def smaller(program: Program, state: State) -> Iterator[Program]:
    """`state` is that after its first round. Each keeps a call, and the largest cuts come first."""
    nodes = program.rounds[0].nodes
    edited = [program.rounds[:1]] * (len(program.rounds) > 1)
    edited += [tuple(_cut(graph, at) for graph in program.rounds) for at in range(len(nodes))]
    for at, node in enumerate(nodes):
        if len(made := defines(node)) == 1:
            for operand in (name for name in uses(node) if _can_stand_in(state, name, made[0])):
                edited.append(tuple(_bypass(graph, at, made[0], operand) for graph in program.rounds))
    yield from (replace(program, rounds=rounds) for rounds in dict.fromkeys(edited) if rounds[0].calls)


def _cut(graph: Graph, at: int) -> Graph:
    """Without a node, all that depends on it, and the arguments that are then unused."""
    gone, kept = set(defines(graph.nodes[at])), list(graph.nodes[:at])
    for node in graph.nodes[at + 1 :]:
        if gone.isdisjoint(uses(node)):
            kept.append(node)
        else:
            gone.update(defines(node))
    returned = tuple(each for each in graph.returned if each.name not in gone)
    seeds = tuple((result, seed) for result, seed in graph.seeds if not {result.name, seed} & gone)
    needed = {*(each.name for each in returned), *(seed for _, seed in seeds)}
    nodes: list[Node] = []
    for node in reversed(kept):
        if not isinstance(node, Argument | Alias) or node.name in needed:
            needed.update(uses(node))
            nodes.insert(0, node)
    return Graph(tuple(nodes), returned, tuple(each for each in graph.readers if each[0] not in gone), seeds)


def _can_stand_in(state: State, operand: str, result: str) -> bool:
    """A write to either would then reach both, perhaps under a call that still reads it."""
    pairs = [(scope.get(operand), scope.get(result)) for scope in state.scopes]
    return all(
        isinstance(a, torch.Tensor)
        and isinstance(b, torch.Tensor)
        and (a.shape, a.dtype) == (b.shape, b.dtype)
        and not (shares_storage(a, state.written) or shares_storage(b, state.written))
        for a, b in pairs
    )


def _bypass(graph: Graph, at: int, result: str, operand: str) -> Graph:
    """Without a node: what used its result uses its operand."""

    def text(source: str) -> str:
        return VARIABLE.sub(lambda word: operand if word[0] == result else word[0], source)

    def renamed(node: Node) -> Node:
        if isinstance(node, Collective):
            statements = tuple(replace(each, source=text(each.source)) for each in node.statements)
            answers = tuple(operand if answer == result else answer for answer in node.answers)
            return replace(node, statements=statements, answers=answers, operands=tuple(map(text, node.operands)))
        return replace(node, expression=text(node.expression)) if isinstance(node, Step) else node

    nodes = *graph.nodes[: at + 1], *map(renamed, graph.nodes[at + 1 :])
    returned = tuple(replace(each, name=text(each.name)) for each in graph.returned)
    return _cut(replace(graph, nodes=nodes, returned=returned), at)
