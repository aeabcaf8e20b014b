"""The dtensor family's own logic: shards, the oracle, drawing, shrinking and its file."""

import shutil
from dataclasses import replace
from itertools import islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from conftest import ROOT, dtensor_case
from harness import ConformError
from harness._families.base import Space
from harness._families.dtensor import opinfo
from harness._families.dtensor.catalog import load_catalog
from harness._families.dtensor.family import DTensors
from harness._families.dtensor.placements import kinds
from harness._program.nodes import Inapplicable
from harness._program.shards import joined, span
from harness._search.draws import stream

CASES = ROOT / "cases"


def chunks(whole, ranks, dim):
    parts = list(whole.chunk(ranks, dim))
    return parts + [whole.narrow(dim, 0, 0)] * (ranks - len(parts))


@given(st.integers(1, 12), st.integers(1, 5))
def test_spans_are_those_of_chunk(length, ranks):
    whole = torch.arange(length)
    assert [whole.narrow(0, *span(length, ranks, at)).tolist() for at in range(ranks)] == [
        part.tolist() for part in chunks(whole, ranks, 0)
    ]


@given(st.tuples(st.integers(1, 7), st.integers(1, 7)), st.tuples(*[st.integers(0, 1)] * 2), st.integers(1, 3))
def test_shards_on_two_dimensions_join(shape, dims, ranks):
    whole = torch.arange(shape[0] * shape[1]).view(shape)
    parts = [part for outer in chunks(whole, 2, dims[0]) for part in chunks(outer, ranks, dims[1])]
    assert torch.equal(joined(parts, dims, (2, ranks), shape, 0, True), whole)


@pytest.mark.parametrize(
    ("parts", "how", "words"),
    [([[1], [2, 3]], 0, "has shape"), ([[1, 2, 3], [1, 2, 4]], "", "replicas differ"), ([[1, 2], [3]], 1, "no such")],
)
def test_parts_that_do_not_fit_are_named(parts, how, words):
    with pytest.raises(ValueError, match=words):
        joined([torch.tensor(part) for part in parts], [how], (2,), (3,), 0, True)


@pytest.mark.parametrize(
    ("length", "placements", "mesh", "expected"),
    [
        (4, ("S0",), (2,), {"even"}),
        (4, ("S0",), (3,), {"empty"}),
        (5, ("S0",), (3,), {"uneven"}),
        (6, ("S0", "S0"), (2, 2), {"uneven", "twice"}),
        (4, ("R", "Pmax"), (2, 2), {"partial_max"}),
    ],
)
def test_kinds_of_placement(length, placements, mesh, expected):
    assert kinds((length,), placements, mesh) == expected


@pytest.mark.parametrize(
    ("code", "dtype", "words"),
    [
        ("(x0 * 0).sort()", "float32", "equal elements"),
        ("x0.index_put((x0.long() * 0,), x0)", "float32", "writes twice"),
        ("torch.rand_like(x0)", "float32", "random"),
        ("x0 * 10000", "float16", "overflowing"),
        ("torch.linalg.solve_ex(x0.view(2, 2) * 0, x0[:2])", "float32", "singular"),
        ("torch.cholesky_solve(x0.view(2, 2), x0.view(2, 2) * 0)", "float32", "singular"),
        ("torch.special.legendre_polynomial_p(x0.log(), 7)", "float32", "uninitialised"),
        ("x0.view(5)", "float32", "one process raises"),
    ],
)
def test_what_pytorch_leaves_open_is_no_case(dtensors, code, dtype, words):
    with pytest.raises(Inapplicable, match=words):
        dtensors.subject(dtensor_case(code, (4,), "S0", dtype=dtype))


def test_what_fresh_memory_held_does_not_decide_whether_a_case_is_taken(dtensors):
    class DirtyMemory(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            result = op(*arguments, **(keywords or {}))
            return result.fill_(3e38) if op is torch.ops.aten.empty_like.default and result.itemsize > 2 else result

    with DirtyMemory():
        subject = dtensors.subject(dtensor_case("torch.empty_like(x0).fill_(2)", (2,), "S0"))
    assert subject.expected.at(0, 0)["result"].value.tolist() == [2, 2]


def test_a_kernel_that_trusts_its_arguments_keeps_its_shapes_in_shrinking(dtensors):
    """On a scalar it would crash the driver."""
    case = dtensor_case("torch._chunk_cat([x0], 0, 2)", (4,), "S0", op="_chunk_cat")
    assert {each.operands[0].shape for each in dtensors.smaller(case)} == {(4,)}


@pytest.mark.parametrize(("code", "judged"), [("torch.corrcoef(x0)", False), ("x0.floor()", True), ("x0 * 1e-9", True)])
def test_only_a_gradient_whose_terms_cancel_is_open(dtensors, code, judged):
    subject = dtensors.subject(dtensor_case(code, (4,), "Psum", incoming=("R",)))
    assert (subject.expected.in_full.at(0, 0)["x0.grad"] is not None) == judged


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_zero_gradient_of_a_scalar_is_judged(dtensors, dtype):
    subject = dtensors.subject(dtensor_case("torch.sgn(x0)", (), "R", dtype=dtype, incoming=("R",)))
    assert subject.expected.in_full.at(0, 0)["x0.grad"].value == 0


@pytest.mark.parametrize(("placement", "judged"), [("S0", True), ("Psum", False)])
def test_a_tie_with_a_neighbouring_float_is_open_for_a_partial_sum(dtensors, placement, judged):
    case = dtensor_case("(x0 == 1.5 + 2**-10).half(), x0 * 2", (2,), placement, dtype="float16")
    case = case.with_operands({0: replace(case.operands[0], values="1.5 3")})
    assert (dtensors.subject(case).expected.in_full.at(0, 0)["result[0]"] is not None) == judged


def test_only_a_tensor_that_is_partial_may_be_asked_to_stay_so(dtensors):
    assert dtensors.subject(dtensor_case("x0.redistribute(placements=to)", (4,), "Pavg", to=("Pavg",)))
    with pytest.raises(Inapplicable, match="cannot be moved"):
        dtensors.subject(dtensor_case("x0.abs().redistribute(placements=to)", (4,), "Pavg", to=("Pavg",)))


def test_whole_numbers_that_turn_into_floats_are_held_to_float64_too(dtensors):
    case = dtensor_case("x0.rad2deg().norm(1)", (20, 20), "S0", dtype="bool")
    case = replace(case, operands=(replace(case.operands[0], values="1"),))
    expected = dtensors.subject(case).expected.in_full.at(0, 0)["result"]
    assert float(expected.value) == pytest.approx(400 * 180 / torch.pi, rel=1e-7)
    assert expected.atol < 1e-4 * float(expected.value)
    assert torch.get_default_dtype() == torch.float32


def test_the_allowance_follows_the_dtype_and_the_conditioning(dtensors):
    def allowance(code, dtype):
        expected = dtensors.subject(dtensor_case(code, (4,), "S0", dtype=dtype)).expected.in_full.at(0, 0)["result"]
        return expected.atol / float(expected.value.abs().max())

    plain, coarse = (allowance("x0 + 1", dtype) for dtype in ("float32", "bfloat16"))
    assert plain < 2e-6 < allowance("(x0 * 100).sin()", "float32") < 1e-3 < coarse < 0.1


@pytest.mark.parametrize("code", ["x0.amax(0)", "x0.logsumexp(0)", "x0.median()"])
def test_a_gradient_keeps_a_tight_allowance(dtensors, code):
    expected = dtensors.subject(dtensor_case(code, (4,), "Psum", incoming=("R",))).expected.in_full.at(0, 0)
    assert expected["x0.grad"].atol < 1e-5


def test_drawn_cases_span_the_placements_and_shrink_to_valid_ones(dtensors):
    ops = [f"dtensor.{name}" for name in ("add", "mean", "redistribute", "__setitem__")]
    space = Space(ops[0], 4, ("float32", "bfloat16", "int64"), wanted=ops)
    drawn = list(islice(stream(dtensors.cases(space), "seed"), 150))
    placed = {kind for each in drawn for kind in dtensors.placed(each.case)}
    assert placed >= {"replicate", "even", "uneven", "empty", "twice", "2d", "backward", "partial_sum", "partial_max"}
    smaller = [list(dtensors.others(each, dtensors.smaller(each.case))) for each in drawn[:20]]
    assert all(other.world_size <= 4 for others in smaller for other in others)
    assert sum(map(bool, smaller)) >= 18


def test_a_placement_that_an_operation_has_not_had_comes_first(dtensors):
    tried = {"dtensor.sin": {"S0", "S1", "Psum", "Pmax", "Pmin"}}
    space = Space("dtensor.sin", 2, ("float32",), tried=tried)
    firsts = [each.case.operands[0].placements for each in islice(stream(dtensors.cases(space), "seed"), 40)]
    assert firsts.count(("Pavg",)) > 20


def test_every_name_in_the_file_is_an_operation():
    catalog, names = load_catalog(CASES), opinfo.names()
    own = {*names, *(extra.op for extra in catalog.extra)}
    assert {*catalog.swapped, *catalog.views, *catalog.may_alias, *catalog.as_sampled} <= own
    assert len(DTensors(CASES).targets) > 500


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"x0.full_tensor()"', '"x0.full_tensor("', "not Python"),
        ("may_alias =", "may_aliass =", "may_aliass"),
        ("'cannot be performed", "'(cannot be performed", "regular expression"),
    ],
)
def test_a_mistake_in_the_file_is_named(old, new, words, tmp_path):
    path = shutil.copy(CASES / "dtensor.toml", tmp_path / "dtensor.toml")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ConformError, match=words):
        load_catalog(tmp_path)
