"""A program: a graph of nodes for each round, and what is read back after it."""

from dataclasses import dataclass
from typing import Literal

from harness._program.layouts import place
from harness._program.nodes import Collective, Listed, Node, Ranks, Statement, Tensor, statements

Role = Literal["result", "input", "storage", "gradient", "metadata", "return"]
Reader = Literal["tensor", "metadata", "tolist", "numpy"]
Dynamic = Literal["static", "dynamic", "automatic"]


@dataclass(frozen=True)
class Variable:
    """A name, and the ranks on which it is not None."""

    name: str
    ranks: Ranks
    role: Role = "result"


@dataclass(frozen=True)
class Graph:
    """Nodes in the order in which they run."""

    nodes: tuple[Node, ...]
    returned: tuple[Variable, ...]
    readers: tuple[tuple[str, Reader], ...] = ()  # results that are read in another way than as a tensor
    seeds: tuple[tuple[Variable, str], ...] = ()  # each result of the backward pass, and its incoming gradient
    checkpointed: tuple[tuple[int, int], ...] = ()  # ranges of nodes that the backward pass runs again

    @property
    def calls(self) -> list[Collective]:
        return [node for node in self.nodes if isinstance(node, Collective)]

    @property
    def tensors(self) -> list[Tensor]:
        return [node for node in self.nodes if isinstance(node, Tensor)]

    @property
    def statements(self) -> list[Statement]:
        return [statement for node in self.nodes for statement in statements(node)]


@dataclass(frozen=True)
class Program:
    """One compiled function runs every round, so their graphs differ only in their arguments."""

    world_size: int
    rounds: tuple[Graph, ...]
    dynamic: Dynamic = "static"
    late_rank: int | None = None
    eager_ranks: Ranks = ()  # these do not compile
    compiles_backward: bool = False  # by compiled autograd, if that option is set

    @property
    def calls(self) -> list[Collective]:
        return self.rounds[0].calls

    @property
    def everyone(self) -> Ranks:
        return tuple(range(self.world_size))


def observed(graph: Graph) -> dict[str, Role]:
    """What is compared after a round, by its expression. Results come first, so that they are waited for."""
    roles: dict[str, Role] = {variable.name: variable.role for variable in graph.returned}
    roles |= {f"{name}'s metadata": "metadata" for name, reader in graph.readers if reader == "metadata"}
    for node in graph.nodes:
        if isinstance(node, Listed) or (isinstance(node, Tensor) and node.watched):
            roles.setdefault(node.name, "input")
        if isinstance(node, Tensor) and node.watched and not node.leaf and _is_view(node):
            roles[f"{node.name}._base"] = "storage"
    return roles | {f"{node.name}.grad": "gradient" for node in graph.tensors if node.leaf}


def _is_view(node: Tensor) -> bool:
    return any(strides is not None for strides, _ in map(place, node.shapes, node.layouts))
