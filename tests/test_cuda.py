"""What a GPU does otherwise than the CPU, on workers of the stand-in that these tests share."""

import threading
from collections import Counter
from dataclasses import replace
from itertools import islice

import pytest
import torch

from conftest import PLANTED, ROOT, dtensor_case, engine_for
from harness._backends import make_backend
from harness._families.collective.case import Call, Case
from harness._families.dataflow.flow import Flow, Part
from harness._known.entries import load_known
from harness._program import prelude
from harness._program.forms import Expectation, Source
from harness._search.draws import space_on, stream
from harness._triage.repro import repro_script
from harness._trials.failure import Failure
from harness._worker import counting

ENTRIES = {entry.id: entry for entry in load_known(ROOT / "cases" / "known.toml")}
STANDIN = str(PLANTED / "cuda_standin.py")
PROGRAM = """
import os, threading
program = None

def each_round(rank, device):
    yield []

def observe(program, rank, device):
    x, seen = torch.ones(2, requires_grad=True), []
    x.register_hook(lambda _: seen.append({hook}))
    x.sum().backward()
    return {{"seen": seen[0]}}
"""
SLOW_COMPILE = "eval('lambda: time.sleep(2.5)', {'__name__': 'torch._inductor.compile_fx', 'time': time})()"
GATHERS = Flow((Part("input", shape=(2, 2)), *[Part("funcol.all_gather_tensor", of=(0,))] * 2))


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("standin")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STANDIN_LOG", str(folder / "log"))
        with engine_for(folder, device="cuda", preload=STANDIN, baseline_preload=STANDIN, modes=["eager"]) as engine:
            yield engine


@pytest.fixture
def spoiled(engine):
    """Changes the workers for one test."""
    yield lambda statement: in_backward(engine, f"exec({statement!r})")
    engine.executor.pool.refresh()


def in_backward(engine, hook, patience=20):
    return engine.executor.run_once(Source(PROGRAM.format(hook=hook), 2), patience)


def seen(outcome):
    return outcome.replies[0]["rounds"][0]["seen"]


def test_the_standin_has_one_lasting_thread_for_backward_passes(engine):
    asked = "(threading.get_ident(), threading.current_thread() is threading.main_thread())"
    first, second = (eval(seen(in_backward(engine, asked))) for _ in range(2))
    assert first == second == (first[0], False)


def test_a_compile_on_that_thread_counts_towards_no_deadline(engine):
    assert not in_backward(engine, SLOW_COMPILE, patience=1).stuck


def test_a_hang_on_that_thread_is_reported_with_its_line(engine):
    outcome = in_backward(engine, "time.sleep(3600)", patience=2.5)
    assert outcome.stuck == [0, 1]
    assert "time.sleep(3600)" in outcome.logs[0]


def test_the_workers_forget_dtensors_choices_on_that_thread_too(engine, dtensors):
    subject = dtensors.subject(dtensor_case("x0 * x0", (4,), "S0", incoming=("R",)))
    assert engine.executor.trial(subject, "eager").verdict == "pass"
    handlers = "torch.distributed.tensor.DTensor._op_dispatcher._custom_op_handlers"  # as each operation looks up first
    hits_and_misses = f"{handlers} and torch._C._get_DTensor_sharding_propagator_cache_stats()"
    assert seen(in_backward(engine, hits_and_misses)) == "(0, 0)"


def test_a_replay_of_a_cuda_graph_on_that_thread_counts(monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    monkeypatch.setattr(type(counting.TALLY), "counts", Counter())
    counting.count_cuda_graph_replays()
    (thread := threading.Thread(target=torch.cuda.CUDAGraph.replay, args=[None])).start()
    thread.join()
    assert counting.TALLY.counts["replays"] == 1


@pytest.mark.parametrize(("dtype", "verdict"), [("float32", "pass"), ("int64", "unsupported")])
def test_a_step_that_the_device_cannot_compute_is_no_finding(engine, dataflow, dtype, verdict):
    parts = (
        Part("input", shape=(2, 2), options={"dtype": dtype}),
        Part("funcol.all_reduce", of=(0,)),
        Part("gram", of=(1,)),
    )
    assert engine.executor.trial(dataflow.subject(Flow(parts)), "eager").verdict == verdict


@pytest.mark.parametrize(
    ("name", "op"), [("dataflow", "dataflow"), ("family", "dist.all_gather"), ("family", "nn.reduce")]
)
def test_the_steps_of_drawn_cases_all_run_alone_on_the_cpu(name, op, request):
    """Any that did not would pass for a limit of the device."""
    space, ran = space_on(make_backend("cpu", None), op, 2, ["funcol.all_reduce"]), 0
    for subject in islice(stream(request.getfixturevalue(name).cases(space), op), 40):
        if steps := subject.plain_steps():
            exec(steps.text, scope := dict(vars(prelude)))
            ran += scope["observe"](None, 0, "cpu") == {}
    assert ran > 10


def test_a_step_that_raises_is_no_rejection_and_excuses_no_other_error(engine, family, spoiled):
    def verdicts():
        cases = (
            Call("dist.all_gather_into_tensor", options={"before": "scale"} | more)
            for more in ({}, {"invalid": "dtype"})
        )
        return [engine.executor.trial(family.subject(Case((call,))), "eager").verdict for call in cases]

    assert verdicts() == ["pass", "pass"]
    spoiled("def no(*_, **__): raise RuntimeError('no')\ntorch.Tensor.__mul__, torch.kept = no, torch.Tensor.__mul__")
    assert verdicts() == ["unsupported", "unsupported"]
    spoiled("dist.all_gather_into_tensor, torch.Tensor.__mul__ = torch.Tensor.__mul__, torch.kept")
    assert verdicts()[0] == "error"
    spoiled("def no(*_): raise RuntimeError('no such step')\ntorch.Tensor.add_ = no")
    early = Case((Call("dist.all_gather_into_tensor", options={"after": "in_place"}),))
    spoiled("dist.all_gather_into_tensor = lambda *_, **__: 1 / 0")
    assert engine.executor.trial(family.subject(early), "eager").verdict == "error"


def test_cudnn_computes_in_float32_unless_the_user_says_otherwise(engine):
    assert seen(in_backward(engine, "torch.backends.cudnn.allow_tf32")) == "False"
    text = "from __future__ import annotations\nimport torch\ntorch.backends.cudnn.allow_tf32 = True\n"
    common = {"title": "", "arguments": None, "tries": 1, "patches": {}}
    script = repro_script(
        Source(text, 2, path="/mine.py"), Expectation([[{}]] * 2), "eager", engine.executor.backend, **common
    )
    assert 0 < script.index("__future__") < script.index("allow_tf32 = torch") < script.index("allow_tf32 = True")


def test_a_file_may_set_the_precision_in_the_newer_way(engine):
    text = "import torch\ntorch.backends.fp32_precision = 'tf32'\n" + PROGRAM.format(
        hook="torch.backends.cudnn.allow_tf32"
    )
    assert seen(engine.executor.run_once(Source(text, 2, path="/mine.py"), 20)) == "True"
    engine.executor.pool.refresh()


def test_a_block_that_held_the_right_answer_no_longer_does(engine, dataflow, spoiled):
    subject = dataflow.subject(replace(GATHERS, parts=GATHERS.parts[:2]))
    spoiled("os.environ['STANDIN_SPOILS'] = 'stale'")
    assert [engine.executor.trial(subject, "eager").verdict for _ in range(2)] == ["pass", "wrong"]


@pytest.mark.parametrize(
    ("dump", "proved_first", "words"),
    [
        ("1 / 0", False, "cannot be read (ZeroDivisionError"),
        ("1 / 0", True, "cannot be read (ZeroDivisionError"),
        ("__import__('pickle').dumps({})", False, "does not show an all-reduce"),
    ],
)
def test_right_values_do_not_pass_without_a_record_of_their_order(engine, dataflow, spoiled, dump, proved_first, words):
    engine.executor.pool.refresh()
    if proved_first:
        assert engine.executor.trial(dataflow.subject(GATHERS), "eager").verdict == "pass"
    spoiled(f"torch._C._distributed_c10d._dump_nccl_trace = lambda **_: {dump}")
    judgement = engine.executor.trial(dataflow.subject(GATHERS), "eager")
    assert (judgement.verdict, words in judgement.message) == ("unknown", True)


def test_a_rank_outside_a_subgroup_still_has_its_record(engine, dataflow, spoiled):
    assert seen(spoiled("assert (subgroup(0) == -100) == dist.get_rank()")) == "None"
    judgement = engine.executor.trial(dataflow.subject(GATHERS), "eager")
    assert (judgement.verdict, [len(each) for each in judgement.outcome.issued.values()]) == ("pass", [2, 2])


def named(engine, subject):
    judgement = engine.executor.trial(subject, "eager")
    return judgement.message, engine.triager._decider.decide(Failure(subject, "eager", judgement)).entry


@pytest.mark.slow
def test_an_error_in_cudas_words_has_the_name_that_it_has_on_the_cpu(engine, dtensors, family):
    entry = ENTRIES["dtensor-empty-shard"]
    assert named(engine, dtensors.subject(entry.witness)) == (
        "RuntimeError: CUDA error: invalid configuration argument",
        entry,
    )
    entry = ENTRIES["funcol.permute_tensor-eager-error-multi_dim"]
    message, found = named(engine, family.subject(Case((Call("funcol.permute_tensor", (2, 512, 512)),))))
    assert ("CUDA out of memory" in message, found) == (True, entry)


@pytest.mark.slow
def test_what_fails_only_on_the_device_or_in_another_step_gets_no_such_name(engine, dtensors, family, spoiled):
    spoiled(
        "def no(*_, **__): raise RuntimeError('no')\ntorch.distributed.nn.functional.all_reduce = torch.Tensor.cos = no"
    )
    early = replace(
        ENTRIES["dtensor-empty-shard"].witness.calls[0],
        code="z = hasattr(x0, 'placements') and x0.cos()\ntorch.amax(x0)",
    )
    subjects = (
        dtensors.subject(replace(ENTRIES["dtensor-empty-shard"].witness, calls=(early,))),
        family.subject(Case((Call("nn.all_reduce"),))),
    )
    assert [named(engine, subject) for subject in subjects] == [("RuntimeError: no", None)] * 2


@pytest.mark.slow
def test_a_device_that_lacks_memory_for_a_right_case_is_no_finding(engine, family):
    subject = family.subject(Case((Call("funcol.all_reduce"),)))
    full = "def program(*_): raise RuntimeError('CUDA out of memory')"
    source = replace(subject.source, text=f"{subject.source.text}if hasattr(torch, 'standin_block'): exec({full!r})")
    assert engine.executor.trial(replace(subject, source=source), "eager").verdict == "unknown"


def test_one_gpu_has_nccl_for_one_rank_and_gloo_for_two():
    alone = make_backend("cuda", None).by_default(1)
    assert [alone.at(size).name for size in alone.world_sizes((2, 3), None, 1)] == ["nccl", "gloo"]
    assert [each.has_mode("inductor_cudagraphs") for each in (alone, alone.at(1), alone.at(2))] == [True, True, False]
    assert make_backend("cuda", alone.name).at(2).name == "gloo"
    assert make_backend("cuda", None).by_default(2).at(2).name == "nccl"
