import pytest
import torch

from harness._case import Call, Case
from harness._judge.verdict import as_reported, judge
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


@pytest.mark.parametrize(("replays", "verdict"), [((1, 1), "pass"), ((1, 0), "unsupported")])
def test_cuda_graphs_pass_only_if_every_rank_replayed_one(program, replays, verdict):
    seen = outcome(program)
    for rank, count in enumerate(replays):
        seen.replies[rank]["replays"] = count
    assert as_reported(program, "inductor_cudagraphs", judge(program, seen, [], needs_graph=True)).verdict == verdict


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


def raising(program, *errors):
    """Each rank raises its (type, message); None returns and "stuck" never answers."""
    result = outcome(program)
    for rank, error in enumerate(errors):
        if error == "stuck":
            del result.replies[rank]
            result.stuck.append(rank)
        elif error:
            described = {"type": error[0], "message": error[1], "where": "", "traceback": "", "from_tracing": False}
            result.replies[rank] |= {"status": "raised", "error": described}
    return result


CHECK = "ValueError", "wrong dtype"


@pytest.mark.parametrize(
    ("other", "verdict"),
    [
        (CHECK, "pass"),
        (("VendorError", "bad output"), "pass"),
        (("TypeError", "output tensor must have the same type as input tensor"), "pass"),
        (None, "accepted"),
        ("stuck", "hang"),
        (("NameError", "name 'x' is not defined"), "error"),
        (("TypeError", "check() got an unexpected keyword argument 'x'"), "error"),
        (("TorchRuntimeError", "Dynamo failed to run FX node: got AttributeError('no x')"), "error"),
        (("RuntimeError", "false INTERNAL ASSERT FAILED"), "error"),
        (("RuntimeError", "Connection closed by peer"), "error"),
    ],
)
def test_every_rank_must_reject_on_purpose(catalog, other, verdict):
    invalid = render(Case((Call("dist.all_gather_into_tensor", options={"invalid": "dtype"}),)), catalog)
    assert judge(invalid, raising(invalid, CHECK, other), [], needs_graph=False).verdict == verdict


def test_one_ranks_refusal_does_not_excuse_anothers_error(program):
    both = raising(program, ("RuntimeError", "no int16"), ("RuntimeError", "boom"))
    assert judge(program, both, [Refusal("why", "int16")], needs_graph=False).message == "RuntimeError: boom"


@pytest.mark.parametrize(
    ("source", "name", "makers"),
    [({}, "y", (0,)), ({}, "x2", (1,)), ({"source": "previous"}, "y", (1, 0)), ({"source": "previous"}, "x", (0,))],
)
def test_a_mismatch_names_the_collective_that_made_the_value(catalog, source, name, makers):
    calls = Call("funcol.all_reduce"), Call("dist.all_reduce", options=source)
    program = render(Case(calls), catalog)
    recorded = outcome(program)
    recorded.replies[1]["calls"][0][name] = _pack(*_snapshot(torch.zeros(2)))
    judgement = judge(program, recorded, [], needs_graph=False)
    assert [mismatch.makers for mismatch in judgement.mismatches] == [makers]
    assert judgement.message.startswith(f"rank 1, collective {makers[0] + 1} ({calls[makers[0]].op}): {name}[0]")


def test_special_values():
    special = torch.tensor([float("nan"), 0.0])
    assert mismatches(special, -special, signed=True).tolist() == [False, True]
    assert mismatches(torch.tensor([2], dtype=torch.uint8).view(torch.bool), torch.tensor([True])).all()
