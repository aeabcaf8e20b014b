"""Traces a value to the call that made it, and to the others that could have spoilt it."""

import torch

from harness._program.graph import Graph
from harness._program.nodes import Alias, Argument, Collective, Statement, Step, Tensor, defines, uses
from harness._program.state import State, shares_storage


def trace(graph: Graph, state: State | None = None) -> tuple[dict[str, set[int]], list[set[int]]]:
    """The calls that each variable stems from; and for each call, itself and those that its operands depend on.

    Without `state`, a step does not stem from the calls that wrote to its operand. The second result is the same.
    """
    stems: dict[str, set[int]] = {}
    feeders: list[set[int]] = []
    last, local = len(graph.calls) - 1, {node.name for node in graph.tensors}  # no call has had a part in these
    for node in graph.nodes:
        if isinstance(node, Statement):  # a wait may assign its operand again
            continue
        call, found = len(feeders), set[int]().union(*(stems.get(name, ()) for name in uses(node)))
        if isinstance(node, Collective):
            # Any call since a variable was made may have written to it.
            feeders.append({call}.union(*feeders[min(found, default=call) :]))
            found = {call}
        elif isinstance(node, Step) and state:
            held = [scope.get(name) for scope in state.scopes for name in uses(node)]
            read = [value for value in held if isinstance(value, torch.Tensor)]
            wrote = {at for at in range(call) if any(shares_storage(t, state.exchanges[at].written) for t in read)}
            made = wrote.union(*(stems.get(name, ()) for name in uses(node) if name not in local))
            local |= set() if made else {node.name}
            found = made or found
        elif isinstance(node, Tensor) and node.watched:
            found = {min(call, last)}  # an argument comes just before the call that it is for
        stems |= dict.fromkeys([node.name] if isinstance(node, Alias | Argument) else defines(node), found)
    return stems, feeders


def _made_from(graph: Graph, name: str) -> set[str]:
    found = {name}
    for node in graph.nodes:
        if not found.isdisjoint(uses(node)):
            found.update(defines(node))
    return found - {name}


class Lineage:
    def __init__(self, graph: Graph, state: State) -> None:
        self._graph, self._state, self._several = graph, state, len(graph.calls) > 1
        self._stems, self._feeders = trace(graph, state) if self._several else ({}, [])
        self._origins: dict[str, str] = {}  # a weight and its product stand for the result that is weighted
        for step in graph.nodes:
            if isinstance(step, Step) and step.kind == "weighted":
                result, weight = uses(step)
                self._origins |= {weight: result, step.name: result}

    def makers(self, rank: int, name: str, value: object, *, gradient: bool) -> tuple[int, ...]:
        """The call that produced a variable's value on one rank comes first."""
        if not self._several:
            return (0,)
        state, feeders = self._state, self._feeders
        # A gradient is computed from every value that its tensor meets on the way to the results.
        met = {at for made in _made_from(self._graph, name) for at in self._stems.get(made, ())} if gradient else set()
        if origin := self._origins.get(name):  # ranks may differ in which calls they gave it to
            name, value = origin, state.scopes[rank].get(origin)
        stems = met if met and met.isdisjoint(self._stems[name]) else self._stems[name]
        producer = owner = max(stems, default=0)
        users = []
        if isinstance(value, torch.Tensor):
            users = [at for at, exchange in enumerate(state.exchanges) if shares_storage(value, exchange.passed)]
            producer = max([owner, *users]) if shares_storage(value, state.written) else owner
        if gradient:
            users += [at for at, each in enumerate(feeders) if producer in each]
        return producer, *sorted(feeders[owner].union(*(feeders[at] for at in {*users, *stems, *met})) - {producer})
