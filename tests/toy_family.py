"""`conform` with one more family: chains of all-reduces and local steps."""

from hypothesis import strategies as st

from harness._cli.main import main
from harness._families.base import GraphFamily, Target
from harness._families.registry import FAMILIES
from harness._program.graph import Graph, Program, Variable
from harness._program.nodes import Collective, Drawn, Statement, Step, Tensor, defines

SHAPE = (2,)


def link(kind, operand, result, ranks):
    if kind == "double":
        return Step(result, kind, f"{operand} * 2", ranks, arithmetic=True)
    source = Statement(f"{result} = funcol.all_reduce({operand}, {kind!r}, dist.group.WORLD)", ranks)
    return Collective("chain", ranks, (source,), SHAPE, (operand,), (("reduce", kind),), reduction=kind)


def chain(kinds, size):
    ranks = tuple(range(size))
    start = Tensor("x0", "float32", (SHAPE,) * size, ("contiguous",) * size, Drawn(salt=0))
    links = [link(kind, f"x{at}", f"x{at + 1}", ranks) for at, kind in enumerate(kinds)]
    return Program(size, (Graph((start, *links), (Variable(f"x{len(kinds)}", ranks),)),))


class Chains(GraphFamily):
    name = "chains"

    def __init__(self, cases_folder):
        self.targets = {"chain": Target("chain")}

    def programs(self, space):
        kinds = st.lists(st.sampled_from(["double", "sum", "max"]), min_size=3, max_size=6)
        return kinds.map(lambda drawn: chain([*drawn, "sum"], space.world_size))

    def vetted(self, case, own):
        """Its record is source, which a shipped family would have to check. Only the tests store these."""
        return case

    def meaning(self, call, exchange):
        exchange.reduction = call.reduction
        result = exchange.reduce(exchange.read(call.operands[0]))
        exchange.give(defines(call)[0], [result] * len(call.ranks))


if __name__ == "__main__":
    FAMILIES[Chains.name] = Chains
    raise SystemExit(main())
