"""The dataflow family's own logic, with no workers."""

from dataclasses import replace
from itertools import islice

import pytest
import torch

from harness._backends import make_backend
from harness._families.dataflow.exact import Dyadic
from harness._families.dataflow.flow import Flow, Part
from harness._families.dataflow.steps import STEPS
from harness._judge.order import out_of_step
from harness._passes import ON, load_passes
from harness._program.nodes import Inapplicable
from harness._program.state import Exchange
from harness._search.draws import space_on, stream
from harness._settings import shipped_cases

REDUCE = "funcol.all_reduce"


@pytest.fixture
def strategy(dataflow):
    passes = {name: [ON, *each.variants] for name, each in load_passes(shipped_cases()).passes.items()}
    return dataflow.cases(replace(space_on(make_backend("cpu", None), "dataflow", 3), passes=passes))


@pytest.fixture
def drawn(strategy):
    return islice(stream(strategy, "0"), 2000)


@pytest.mark.filterwarnings("error")
def test_hypothesis_can_describe_a_redraw_without_a_warning(strategy):
    assert len(repr(strategy)) < 1000


@pytest.mark.slow
def test_drawn_graphs_have_every_step_and_traced_call(drawn, family):
    options = "late_wait=yes checkpoint=yes grad=inputs dynamic=dynamic result=unused late=yes"
    options += " group=twin group=split group=last"
    lacking = {*options.split(), "second_dtype=wider", "dtype=bfloat16", 2, 24, *(f"step={name}" for name in STEPS)}
    lacking |= {f"op={op.name}" for op in family.catalog.values() if op.traced}
    for subject in drawn:
        assert 2 <= len(subject.traits) <= 24
        lacking -= {len(subject.traits)}.union(*subject.traits)
        if not lacking:
            break
    assert not lacking


def test_a_stored_case_builds_the_same_program(drawn, dataflow):
    for subject in islice(drawn, 15):
        again = dataflow.subject(dataflow.load(subject.spec))
        assert (again.id, again.source) == (subject.id, subject.source)


def test_a_cut_call_leaves_an_input_of_its_shape(dataflow):
    calls = Part("funcol.all_gather_tensor", (0,)), Part("scale", (1,)), Part(REDUCE, (2,))
    flow = Flow((Part("input", shape=(2, 3)), *calls))
    assert Flow((Part("input", shape=(4, 3)), Part("scale", (0,)), Part(REDUCE, (1,)))) in dataflow.smaller(flow)


def test_the_oracle_follows_steps_and_gradients(dataflow):
    leaf = Part("input", shape=(2,), options={"grad": "yes"})
    subject = dataflow.subject(Flow((leaf, Part("halve", (0,)), Part(REDUCE, (1,)), Part("add_alpha", (2, 0)))))
    first, second = ({name: each.value for name, each in subject.expected.at(rank, 0).items()} for rank in (0, 1))
    assert torch.equal(first["t2"], (first["x"] + second["x"]) / 2 + 2 * first["x"])
    assert first["x.grad"].tolist() == [(1 + 2) / 2 + 2 * 1, (2 + 1) / 2 + 2 * 2]


def test_each_part_of_a_split_reduces_on_its_own(dataflow):
    parts = Part("input", shape=(3,)), Part(REDUCE, (0,), options={"group": "split"})
    subject = dataflow.subject(Flow(parts, world_size=4))
    x, y = ([subject.expected.at(rank, 0)[name].value.tolist() for rank in range(4)] for name in "xy")
    assert y == [[a + b for a, b in zip(x[first], x[first + 1], strict=True)] for first in (0, 0, 2, 2)]
    assert "graphs_differ" not in subject.traits[0]


@pytest.mark.parametrize(("value", "dtype"), [(65, torch.bfloat16), (32.5, torch.bfloat16), (1 / 3, torch.float64)])
def test_a_value_that_could_round_is_not_drawn(value, dtype):
    Dyadic().require_room(torch.tensor([-15.75, 2], dtype=dtype))
    with pytest.raises(Inapplicable):
        Dyadic().require_room(torch.tensor([value], dtype=dtype))


def test_a_value_is_traced_to_its_calls_and_not_to_the_next_one(dataflow):
    inputs = [Part("input", shape=(2,))] * 2
    parts = inputs[0], Part(REDUCE, (0,)), inputs[1], Part("add", (1, 2)), inputs[1], Part(REDUCE, (4,))
    assert dataflow.subject(Flow(parts)).expected.at(0, 0)["t"].makers == (0,)


def test_a_gradient_is_traced_to_the_calls_that_it_is_computed_from(dataflow):
    plain, leaf = Part("input", shape=(2, 2)), Part("input", shape=(2, 2), options={"grad": "yes"})
    parts = plain, Part(REDUCE, (0,)), leaf, Part("matmul", (1, 2)), plain, Part(REDUCE, (4,))
    assert dataflow.subject(Flow(parts)).expected.at(0, 0)["x2.grad"].makers == (0,)


def test_a_late_wait_keeps_a_result_traced_to_its_call(dataflow):
    plain = Part("input", shape=(2,))
    late = Part(REDUCE, (2,), options={"name": "torch.ops.c10d_functional.all_reduce", "late_wait": "yes"})
    subject = dataflow.subject(Flow((plain, Part(REDUCE, (0,)), plain, late, Part("scale", (3,)))))
    assert "late_wait=yes" in subject.traits[1]
    assert subject.expected.at(0, 0)["t"].makers == (1,)


def spoilt(dataflow, case, culprit):
    """What is expected if this call gives 2x + 1 for each x."""

    def spoil(exchange, results):
        if len(exchange._state.exchanges) != culprit + 1:
            return results
        return [each if each is None else 2 * each + 1 for each in results]

    give, write = Exchange.give, Exchange.write
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Dyadic, "require_room", lambda *_: None)
        patch.setattr(Exchange, "give", lambda self, name, results: give(self, name, spoil(self, results)))
        patch.setattr(Exchange, "write", lambda self, writes: write(self, [(n, spoil(self, r)) for n, r in writes]))
        return dataflow.subject(case).expected


@pytest.mark.slow
def test_a_value_that_a_call_spoils_has_that_call_among_its_makers(drawn, dataflow):
    roles = set()
    for subject in islice((each for each in drawn if len(each.traits) <= 8), 40):
        for culprit in range(len(subject.traits)):
            other = spoilt(dataflow, subject.case, culprit)
            for rank in range(subject.case.world_size):
                for name, wanted in subject.expected.at(rank, 0).items():
                    if wanted and torch.is_tensor(wanted.value):
                        same = torch.equal(wanted.value, other.at(rank, 0)[name].value)
                        assert same or culprit in wanted.makers, (name, subject.spec)
                        roles |= set() if same else {wanted.role}
    assert roles >= {"result", "gradient"}


def test_nothing_writes_to_what_may_be_a_view_or_a_copy(dataflow):
    parts = Part("input", shape=(2, 2)), Part(REDUCE, (0,)), Part("flat", (1,))
    dataflow.subject(Flow((*parts[:2], Part("in_place", (1,)))))
    with pytest.raises(Inapplicable):
        dataflow.subject(Flow((*parts, Part("in_place", (1,)))))


def test_ranks_are_compared_over_the_groups_that_they_share():
    reduce, gather = (("0", [0, 1, 2], kind) for kind in ("all_reduce of 8", "all_gather of 8"))
    pair = "1", [1, 2], "broadcast of 2"
    assert not out_of_step({0: [reduce, gather], 1: [reduce, pair, gather], 2: [reduce, pair, gather]})
    assert out_of_step({0: [gather, reduce], 1: [gather, gather]}) == (
        "rank 0's collective 2 is all_reduce of 8, and rank 1's is all_gather of 8"
    )
    assert "rank 2's is all_reduce of 8 in group 0" in out_of_step({1: [pair, reduce], 2: [reduce, pair]})
    assert out_of_step({0: [reduce], 1: []}).endswith("rank 1's is missing")
