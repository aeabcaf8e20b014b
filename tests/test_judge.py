from dataclasses import replace

import pytest
import torch

from harness._families.collective.case import Call, Case
from harness._judge.verdict import as_reported, judge
from harness._program.nodes import Refusal
from harness._program.prelude import mismatches
from harness._worker.execute import _snapshot
from harness._worker.outcome import Outcome
from harness._worker.wire import pack


@pytest.fixture
def subject(family):
    return family.subject(Case((Call("dist.all_reduce", (2, 2)),)))


def refusing(subject, pattern):
    return replace(subject.expected, refusals=(Refusal("why", pattern),))


def outcome(subject, change=lambda tensor: tensor, graphs=1, gave_up=""):
    replies = {}
    for rank, (expected,) in enumerate(subject.expected.values):
        seen = {name: pack(*_snapshot(change(e.value.clone()) if rank else e.value)) for name, e in expected.items()}
        replies[rank] = {"status": "returned", "rounds": [seen], "graphs": [graphs], "error": None, "gave_up": gave_up}
    return Outcome(replies)


@pytest.mark.parametrize(
    ("gave_up", "verdict", "is_fault"),
    [("", "unknown", False), ("strided", "graph-break", False), ("oops", "graph-break", True)],
)
def test_right_values_with_no_graph_go_by_what_dynamo_could_not_trace(subject, gave_up, verdict, is_fault):
    judgement = judge(refusing(subject, "strided"), outcome(subject, graphs=0, gave_up=gave_up), needs_graph=True)
    assert (judgement.verdict, judgement.is_fault) == (verdict, is_fault)


def test_a_mismatch_names_rank_tensor_index_and_values(subject):
    judgement = judge(
        subject.expected, outcome(subject, lambda t: t.index_fill(0, torch.tensor(1), 0)), needs_graph=False
    )
    assert judgement.message == "rank 1: x[1, 0] is 0.0, expected 16.0; 2 of 4 elements differ"


@pytest.mark.parametrize("change", [torch.Tensor.double, torch.Tensor.flatten, lambda t: t.nextafter(t + 1)])
def test_dtype_shape_and_the_last_bit_count(subject, change):
    assert judge(subject.expected, outcome(subject, change), needs_graph=False).verdict == "wrong"


@pytest.mark.parametrize(("replays", "verdict"), [((1, 1), "pass"), ((1, 0), "unsupported")])
def test_cuda_graphs_pass_only_if_every_rank_replayed_one(subject, replays, verdict):
    seen = outcome(subject)
    for rank, count in enumerate(replays):
        seen.replies[rank]["replays"] = count
    assert (
        as_reported(subject.expected, "inductor_cudagraphs", judge(subject.expected, seen, needs_graph=True)).verdict
        == verdict
    )


def test_nothing_passes_by_default(subject):
    assert judge(subject.expected, outcome(subject), needs_graph=True).verdict == "pass"
    assert judge(subject.expected, outcome(subject, graphs=0), needs_graph=True).verdict == "unknown"
    short = outcome(subject)
    del short.replies[1]
    assert judge(subject.expected, short, needs_graph=False).verdict == "unknown"


@pytest.mark.parametrize(
    ("message", "verdict"), [("no int16", "unsupported"), ("boom", "error"), ("No space left", "unknown")]
)
def test_only_the_stated_refusal_is_excused(subject, message, verdict):
    raised = outcome(subject)
    error = {"type": "RuntimeError", "message": message, "where": "", "traceback": "", "from_tracing": False}
    raised.replies[1] |= {"status": "raised", "error": error}
    assert judge(refusing(subject, "int16"), raised, needs_graph=False).verdict == verdict


def raising(subject, *errors):
    """Each rank raises its (type, message); None returns and "stuck" never answers."""
    result = outcome(subject)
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
def test_every_rank_must_reject_on_purpose(family, other, verdict):
    invalid = family.subject(Case((Call("dist.all_gather_into_tensor", options={"invalid": "dtype"}),)))
    assert judge(invalid.expected, raising(invalid, CHECK, other), needs_graph=False).verdict == verdict


def test_one_ranks_refusal_does_not_excuse_anothers_error(subject):
    both = raising(subject, ("RuntimeError", "no int16"), ("RuntimeError", "boom"))
    assert judge(refusing(subject, "int16"), both, needs_graph=False).message == "RuntimeError: boom"


@pytest.mark.parametrize(
    ("source", "name", "makers"),
    [({}, "y", (0,)), ({}, "x2", (1,)), ({"source": "previous"}, "y", (1, 0)), ({"source": "previous"}, "x", (0,))],
)
def test_a_mismatch_names_the_collective_that_made_the_value(family, source, name, makers):
    calls = Call("funcol.all_reduce"), Call("dist.all_reduce", options=source)
    subject = family.subject(Case(calls))
    recorded = outcome(subject)
    recorded.replies[1]["rounds"][0][name] = pack(*_snapshot(torch.zeros(2)))
    judgement = judge(subject.expected, recorded, needs_graph=False)
    assert [mismatch.makers for mismatch in judgement.mismatches] == [makers]
    assert judgement.message.startswith(f"rank 1, call {makers[0] + 1} ({calls[makers[0]].op}): {name}[0]")


def test_special_values():
    special = torch.tensor([float("nan"), 0.0])
    assert mismatches(special, -special, signed=True).tolist() == [False, True]
    assert mismatches(torch.tensor([2], dtype=torch.uint8).view(torch.bool), torch.tensor([True])).all()
