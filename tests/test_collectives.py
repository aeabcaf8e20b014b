"""The collective family: properties of its strategy, the oracle and shrinking. No workers are needed."""

import json
import re
from dataclasses import replace
from itertools import islice, product

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from conftest import ROOT
from harness._backends.base import COMMON_DTYPES
from harness._families.base import Space
from harness._families.collective.build import build, meaning
from harness._families.collective.case import Call, Case
from harness._families.collective.family import Collectives
from harness._families.collective.strategy import within_memory
from harness._program import reductions, values
from harness._program.evaluate import evaluate, expectation
from harness._program.nodes import Inapplicable, defines
from harness._program.prelude import mismatches
from harness._search.draws import stream
from harness._triage import identity, shrink


def space(family, op, world_size):
    return Space(op, world_size, COMMON_DTYPES, [name for name, target in family.targets.items() if target.traced])


def drawn(family, op, world_size, count, seed):
    return list(islice(stream(family.cases(space(family, op, world_size)), seed), count))


@settings(max_examples=100, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_a_stored_case_gives_the_same_source(family, data):
    op = data.draw(st.sampled_from(sorted(family.targets)))
    subject = drawn(family, op, data.draw(st.integers(2, 8)), 6, data.draw(st.text("ab")))[-1]
    again = family.subject(family.load(json.loads(json.dumps(subject.spec))))
    assert (again.source.text, again.id) == (subject.source.text, subject.id)
    compile(subject.source.text, "case.py", "exec")


def test_a_seed_fixes_the_cases(family):
    def ids(seed):
        return [subject.id for subject in drawn(family, "dist.all_reduce", 2, 15, seed)]

    assert ids("a") == ids("a") != ids("b")


@given(
    st.sampled_from(COMMON_DTYPES),
    st.integers(1, 8),
    st.sampled_from(["sum", "product"]),
    st.randoms(),
    st.booleans(),
)
def test_no_order_of_reduction_rounds(name, ranks, reduction, random, wide):
    dtype, draw = getattr(torch, name), values.wide if wide else values.plain
    tensors = [torch.tensor(draw(dtype, 40, rank, ranks, 3, reduction), dtype=dtype) for rank in range(ranks)]
    if reduction not in reductions.reductions_for(dtype):
        return
    try:
        expected = reductions.reduce(tensors, reduction)
    except Inapplicable:
        assert reduction == "product"
        return
    random.shuffle(tensors)
    total = tensors[0]
    for tensor in tensors[1:]:
        if dtype.is_complex and reduction == "sum":  # torch's complex add multiplies by 1, turning inf into NaN
            total = torch.complex(total.real + tensor.real, total.imag + tensor.imag)
        else:
            total = total + tensor if reduction == "sum" else total * tensor
    assert not mismatches(total, expected).any()


def test_a_sum_that_could_round_is_not_drawn():
    with pytest.raises(Inapplicable):
        reductions.reduce([torch.tensor([256.0], dtype=torch.bfloat16), torch.ones(1, dtype=torch.bfloat16)], "sum")


def test_the_oracle_differentiates_across_ranks(family):
    subject = family.subject(Case((Call("funcol.all_reduce"),), options={"grad": "inputs"}))
    assert "[[1, 2, 2, 1, 2], [2, 3, 3, 2, 3]][rank]" in subject.source.text  # the incoming gradients
    assert [rank[0]["x.grad"].value.tolist() for rank in subject.expected.values] == [[3, 5], [3, 5]]


def test_shrinking_ends_at_one_case_from_any_start(family):
    def faulty(subject):
        return any({"op=dist.all_reduce", "reduce=max"} <= traits for traits in subject.traits)

    starts = [p for p in drawn(family, "dist.all_reduce", 5, 150, "shrink") if faulty(p)]
    minimal = [shrink.canonicalize(family, shrink.reduce(family, start, faulty), faulty) for start in starts]
    assert len(starts) > 5
    assert {identity.finding_id(family, p, "eager", "wrong") for p in minimal} == {
        "dist.all_reduce-eager-wrong-reduce_max"
    }
    assert all(p.case == replace(p.case, calls=(Call("dist.all_reduce", (2,), {"reduce": "max"}),)) for p in minimal)


def test_an_alternative_that_never_applies_does_not_stall_the_draws(family):
    assert len(drawn(family, "nn._all_gather_base", 2, 120, "skips 0-d tensors")) == 120


@pytest.mark.parametrize("op", ["dist.reduce", "dist.all_reduce_coalesced", "funcol.all_gather_tensor"])
def test_items_that_share_a_survey_leave_out_no_change(family, op):
    def changes(shared_with):
        subjects = [p for size in (2, 3) for p in family.survey(space(family, op, size), 0, shared_with)]
        return [repr((p.case.calls, p.case.dtype)) for p in subjects]

    whole, shared = changes(()), changes((2, 3))
    assert set(shared) == set(whole)
    assert len(shared) < 0.6 * len(whole)
    assert "gather" in op or any("bxor" in change for change in shared)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.complex64])
def test_wide_values_leave_no_rounding_to_the_workers(dtype):
    numbers = values.wide(dtype, 500, 0, 2, 664, "")
    assert values.literal(torch.tensor(numbers, dtype=dtype).tolist()) == values.literal(numbers)


def test_large_blocks_share_one_allowance_of_memory():
    assert within_memory([(700_001,)], 2, 4) == [(700_001,)]
    small, first, second = within_memory([(131, 1), (2, 150_003), (2, 150_003)], 3, 16)
    assert small == (131, 1)
    assert first == second == (2, 20_829)


def spoilt(family, case, culprit):
    """What it would expect if the oracle of one call gave other results."""
    program = build(case, family.catalog).program

    def spoiling(call, exchange):
        meaning(family.catalog, call, exchange)
        if call is program.calls[culprit]:
            returned = [tensor for name in defines(call) for tensor in exchange._state.tensors(name, call.ranks)]
            for tensor in (*exchange.written, *returned):
                tensor.data.copy_(tensor.data.clone() == 0)

    return expectation(program, evaluate(program, spoiling))


def spoilt_values(expected, other):
    for right, wrong in zip(expected.values, other.values, strict=True):
        for name, wanted in right[0].items():
            if torch.is_tensor(wanted.value) and mismatches(wrong[0][name].value, wanted.value).any():
                yield name, wanted


@pytest.mark.parametrize("grad", ["none", "weights"])
@pytest.mark.parametrize("source", ["previous", "same", "odd_previous", "odd_same", "odd_alias"])
def test_a_value_that_a_call_can_spoil_has_that_call_among_its_makers(family, source, grad):
    checked = 0
    for ops in product(["dist.all_reduce", "funcol.all_reduce"], repeat=3):
        calls = Call(ops[0]), *(Call(op, options={"source": source}) for op in ops[1:])
        case = Case(calls, options={"grad": grad, "odd_rank": 1})
        subject = family.subject(case)
        for culprit in range(len(calls)):
            for name, wanted in spoilt_values(subject.expected, spoilt(family, case, culprit)):
                assert culprit in wanted.makers, f"{name} after {ops}"
                checked += 1
    assert checked >= 8 * 3 * 2  # each call's own result, on both ranks


@pytest.mark.parametrize(("second", "makers"), [("dist.all_reduce", (1, 0)), ("funcol.all_reduce", (0, 1))])
def test_a_weighted_result_has_its_makers_on_each_rank(family, second, makers):
    calls = Call("funcol.all_reduce"), Call(second, options={"source": "odd_previous"})
    subject = family.subject(Case(calls, options={"grad": "weights", "odd_rank": 1}))
    assert [rank[0]["z"].makers for rank in subject.expected.values] == [(0,), makers]
    assert subject.expected.values[1][0]["weight.grad"].makers == makers


def test_the_design_follows_a_real_case(family):
    page = (ROOT / "docs" / "design.md").read_text()
    record, source = (re.search(rf"```{language}\n(.*?)```", page, re.DOTALL)[1] for language in ("json", "python"))
    subject = family.subject(family.load(json.loads(record)))
    assert f"`{subject.id}`" in page
    assert source.replace("\n\n\n", "\n\n") == subject.source.text


def test_a_case_file_gets_the_same_alternative_when_it_is_evaluated(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from harness import collective\n"
        "@collective('dist.broadcast', doc='')\n"
        "def mine(call):\n"
        "    x, root = call.input(), 0 if call.choose('root', [None, 1]) is None else 1\n"
        "    call.overwrite(x, x.ranks[root])\n"
        "    call.run(x, root)\n"
    )
    subject = Collectives(tmp_path).subject(Case((Call("dist.broadcast"),)))
    assert "dist.broadcast(x, 0)" in subject.source.text
    assert [rank[0]["x"].value.tolist() for rank in subject.expected.values] == [[1, 2], [1, 2]]
