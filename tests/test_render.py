"""Properties of generation, the oracle and shrinking. No workers are needed."""

import json
from dataclasses import replace
from itertools import product

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from harness._backends.base import COMMON_DTYPES
from harness._case import Call, Case
from harness._draw.shapes import within_memory
from harness._draw.strategy import Space, draw_programs
from harness._draw.survey import survey
from harness._render import reductions, values
from harness._render.builder import render
from harness._render.choices import Inapplicable
from harness._triage import identity, shrink
from harness._worker.prelude import mismatches


def space(catalog, op, world_size):
    return Space(
        catalog,
        op,
        world_size,
        COMMON_DTYPES,
        [name for name in catalog if catalog[name].traced],
        lambda _: True,
    )


@settings(max_examples=100, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_a_stored_case_renders_to_the_same_program(catalog, data):
    op = data.draw(st.sampled_from(sorted(catalog)))
    program = draw_programs(space(catalog, op, data.draw(st.integers(2, 8))), 6, data.draw(st.text("ab")))[-1]
    again = render(Case.from_json(json.loads(json.dumps(program.spec))), catalog)
    assert (again.text, again.id) == (program.text, program.id)
    compile(program.text, "case.py", "exec")


def test_a_seed_fixes_the_cases(catalog):
    def ids(seed):
        return [program.id for program in draw_programs(space(catalog, "dist.all_reduce", 2), 15, seed)]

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


def test_the_oracle_differentiates_across_ranks(catalog):
    program = render(Case((Call("funcol.all_reduce"),), options={"grad": "inputs"}), catalog)
    assert "[[1, 2, 2, 1, 2], [2, 3, 3, 2, 3]][rank]" in program.text  # the incoming gradients
    assert [rank[0]["x.grad"].value.tolist() for rank in program.expected] == [[3, 5], [3, 5]]


def test_shrinking_ends_at_one_case_from_any_start(catalog):
    def faulty(program):
        return any({"op=dist.all_reduce", "reduce=max"} <= traits for traits in program.traits)

    def still_fails(case):
        try:
            program = render(case, catalog)
        except Inapplicable:
            return None
        return program if faulty(program) else None

    starts = [p for p in draw_programs(space(catalog, "dist.all_reduce", 5), 150, "shrink") if faulty(p)]
    minimal = [shrink.canonicalize(shrink.reduce(start, still_fails), still_fails) for start in starts]
    assert len(starts) > 5
    assert {identity.finding_id(p, "eager", "wrong") for p in minimal} == {"dist.all_reduce-eager-wrong-reduce_max"}
    assert all(p.case == replace(p.case, calls=(Call("dist.all_reduce", (2,), {"reduce": "max"}),)) for p in minimal)


def test_an_alternative_that_never_applies_does_not_stall_the_draws(catalog):
    assert len(draw_programs(space(catalog, "nn._all_gather_base", 2), 120, "skips 0-d tensors")) == 120


@pytest.mark.parametrize("op", ["dist.reduce", "dist.all_reduce_coalesced", "funcol.all_gather_tensor"])
def test_items_that_share_a_survey_leave_out_no_change(catalog, op):
    def changes(shared_with):
        programs = [p for size in (2, 3) for p in survey(space(catalog, op, size), 0, shared_with)]
        return [repr((p.case.calls, p.case.dtype)) for p in programs]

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


def spoiling(catalog, culprit):
    """The catalog, but the oracle of one call gives other results."""

    def spoilt(op):
        def describe(site):
            op.describe(site)
            for result in site._results if site._draft.lineage.current == culprit else ():
                for tensor in site._draft.tensors(result.name, result.ranks):
                    tensor.data.copy_(tensor.data.clone() == 0)

        return replace(op, describe=describe)

    return {name: spoilt(op) for name, op in catalog.items()}


def spoilt_values(program, other):
    for right, wrong in zip(program.expected, other.expected, strict=True):
        for name, wanted in right[0].items():
            if torch.is_tensor(wanted.value) and mismatches(wrong[0][name].value, wanted.value).any():
                yield name, wanted


@pytest.mark.parametrize("grad", ["none", "weights"])
@pytest.mark.parametrize("source", ["previous", "same", "odd_previous", "odd_same", "odd_alias"])
def test_a_value_that_a_call_can_spoil_has_that_call_among_its_makers(catalog, source, grad):
    checked = 0
    for ops in product(["dist.all_reduce", "funcol.all_reduce"], repeat=3):
        calls = Call(ops[0]), *(Call(op, options={"source": source}) for op in ops[1:])
        case = Case(calls, options={"grad": grad, "odd_rank": 1})
        program = render(case, catalog)
        for culprit in range(len(calls)):
            for name, wanted in spoilt_values(program, render(case, spoiling(catalog, culprit))):
                assert culprit in wanted.makers, f"{name} after {ops}"
                checked += 1
    assert checked >= 8 * 3 * 2  # each call's own result, on both ranks


@pytest.mark.parametrize(("second", "makers"), [("dist.all_reduce", (1, 0)), ("funcol.all_reduce", (0, 1))])
def test_a_weighted_result_has_its_makers_on_each_rank(catalog, second, makers):
    calls = Call("funcol.all_reduce"), Call(second, options={"source": "odd_previous"})
    program = render(Case(calls, options={"grad": "weights", "odd_rank": 1}), catalog)
    assert [rank[0]["z"].makers for rank in program.expected] == [(0,), makers]
    assert program.expected[1][0]["weight.grad"].makers == makers
