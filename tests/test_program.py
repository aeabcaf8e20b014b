"""A program is a value, and the functions over it are pure. No workers are needed."""

from contextlib import suppress
from functools import partial
from itertools import islice

import pytest
from pydantic import TypeAdapter
from toy_family import Chains, chain

from harness._backends.base import COMMON_DTYPES
from harness._families.base import Space
from harness._families.collective.build import build, meaning
from harness._program.emit import emit
from harness._program.evaluate import evaluate
from harness._program.graph import Program
from harness._program.nodes import Inapplicable, defines, uses
from harness._program.smaller import smaller
from harness._search.draws import stream


@pytest.fixture(scope="module")
def programs(family):
    traced = [name for name, target in family.targets.items() if target.traced]
    spaces = (Space(op, 3, COMMON_DTYPES, traced) for op in family.targets)
    subjects = [subject for space in spaces for subject in islice(stream(family.cases(space), space.op), 5)]
    return [build(subject.case, family.catalog).program for subject in subjects if "large" not in subject.traits[-1]]


def test_a_program_comes_back_from_json_equal_and_prints_the_same(programs):
    adapter = TypeAdapter(Program)
    for program in programs:
        again = adapter.validate_json(adapter.dump_json(program, exclude_defaults=True))
        assert (again, hash(again), emit(again)) == (program, hash(program), emit(program))


def test_a_smaller_program_has_fewer_nodes_and_no_dangling_name(family, programs):
    def size(program):
        return sum(len(graph.nodes) for graph in program.rounds)

    meant, evaluated = partial(meaning, family.catalog), 0
    for program in programs:
        names = {name for node in program.rounds[0].nodes for name in defines(node)}
        for other in smaller(program, evaluate(program, meant)[0]):
            graph = other.rounds[0]
            needed = {name for node in graph.nodes for name in uses(node)} | {each.name for each in graph.returned}
            assert size(other) < size(program)
            assert needed & names <= {name for node in graph.nodes for name in defines(node)}
            with suppress(Inapplicable):
                evaluated += bool(evaluate(other, meant) and compile(emit(other).text, "case.py", "exec"))
    assert evaluated > len(programs)


def test_any_link_of_a_chain_can_be_taken_out():
    def kinds(program):
        return tuple(getattr(node, "kind", None) or node.reduction for node in program.rounds[0].nodes[1:])

    found = {
        kinds(each) for each in Chains(None).smaller(chain(["max", "double", "sum"], 2)) if each.rounds[0].returned
    }
    assert found == {("double", "sum"), ("max", "sum"), ("max", "double")}
