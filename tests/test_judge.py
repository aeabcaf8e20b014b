import pytest
import torch

from harness._case import Call, Case
from harness._judge.verdict import judge
from harness._render.builder import render
from harness._render.program import Refusal
from harness._run.outcome import Outcome
from harness._worker.execute import _pack, _snapshot
from harness._worker.prelude import mismatches


@pytest.fixture
def program(catalog):
    return render(Case((Call("dist.all_reduce", (2, 2)),)), catalog)


def outcome(program, change=lambda tensor: tensor, graphs=1):
    replies = {}
    for rank, (expected,) in enumerate(program.expected):
        seen = {name: _pack(*_snapshot(change(e.value.clone()) if rank else e.value)) for name, e in expected.items()}
        replies[rank] = {"status": "returned", "calls": [seen], "graphs": [graphs], "error": None}
    return Outcome(replies)


def test_a_mismatch_names_rank_tensor_index_and_values(program):
    judgement = judge(program, outcome(program, lambda t: t.index_fill(0, torch.tensor(1), 0)), [], needs_graph=False)
    assert judgement.message == "rank 1: x[1, 0] is 0.0, expected 16.0; 2 of 4 elements differ"


@pytest.mark.parametrize("change", [torch.Tensor.double, torch.Tensor.flatten, lambda t: t.nextafter(t + 1)])
def test_dtype_shape_and_the_last_bit_count(program, change):
    assert judge(program, outcome(program, change), [], needs_graph=False).verdict == "wrong"


def test_nothing_passes_by_default(program):
    assert judge(program, outcome(program), [], needs_graph=True).verdict == "pass"
    assert judge(program, outcome(program, graphs=0), [], needs_graph=True).verdict == "unknown"
    short = outcome(program)
    del short.replies[1]
    assert judge(program, short, [], needs_graph=False).verdict == "unknown"


@pytest.mark.parametrize(
    ("message", "verdict"), [("no int16", "unsupported"), ("boom", "error"), ("No space left", "unknown")]
)
def test_only_the_stated_refusal_is_excused(program, message, verdict):
    raised = outcome(program)
    error = {"type": "RuntimeError", "message": message, "where": "", "traceback": "", "from_tracing": False}
    raised.replies[1] |= {"status": "raised", "error": error}
    assert judge(program, raised, [Refusal("why", "int16")], needs_graph=False).verdict == verdict


def test_special_values():
    special = torch.tensor([float("nan"), 0.0])
    assert mismatches(special, -special, signed=True).tolist() == [False, True]
    assert mismatches(torch.tensor([2], dtype=torch.uint8).view(torch.bool), torch.tensor([True])).all()
