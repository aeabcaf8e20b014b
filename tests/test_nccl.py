"""The CUDA backend, against a stand-in that follows the source of NCCL's process group."""

from collections import Counter

import pytest

from conftest import PLANTED, ROOT, conform, stored_run
from harness._backends import make_backend
from harness._families.collective.case import Call, Case
from harness._passes import load_passes

STANDIN = ["--device=cuda", *(f"--{flag}={PLANTED / 'cuda_standin.py'}" for flag in ("preload", "baseline-preload"))]
NEWER_WORDING = "Unsupported tensor data type for NCCL: "
FORGETS_TO_REDUCE = """import torch
def inputs(rank, world_size, device): return torch.ones(2, device=device)
def program(x): return x
def expected(rank, world_size): return torch.ones(2) * world_size
"""
NEEDS_TWO_RANKS = """format = 2
[[fault]]
id = "two-ranks"
title = "It needs two ranks"
cause = "None."
ops = ["dist.all_gather_into_tensor", "dist.send"]
backends = ["nccl"]
modes = ["eager"]
verdicts = ["wrong"]
witness = { calls = [{ op = "dist.send" }] }
"""


def on_standin(tmp_path, *arguments, gpus=2, **variables):
    env = {"STANDIN_LOG": str(tmp_path / "log"), "STANDIN_GPUS": str(gpus), **variables}
    done = conform(*arguments, *STANDIN, out=tmp_path / "run", env=env, unhurried=True)
    return done, Counter((tmp_path / "log").read_text().splitlines())


def rerun(tmp_path, cases, **variables):
    stored = stored_run(tmp_path / "cases", [(case, "eager") for case in cases], "cuda")
    return on_standin(tmp_path, "run", "--cases-from", stored, "--modes", "eager", **variables)


@pytest.mark.slow
def test_the_quick_profile_has_no_false_finding_and_few_groups(tmp_path):
    done, log = on_standin(tmp_path, "run", "--families", "collective", gpus=3)
    assert (done.code, done.new) == (0, {}), done.out + done.err
    assert done.run["settings"]["world_sizes"] == [2, 3]
    assert done.run["counts"]["pass"] > 2500
    assert 2 <= log["group world"] + log["group part"] <= 30
    assert {line for line in log if line.startswith("set_device")} == {f"set_device {gpu}" for gpu in range(3)}


@pytest.mark.slow
def test_a_group_left_open_is_replaced_and_a_sound_one_is_kept(tmp_path):
    refused = [Case((Call(op),), dtype="int16") for op in ("dist.all_reduce", "dist.batch_isend_irecv")]
    done, log = rerun(tmp_path, [*refused, Case((Call("dist.broadcast"),))], STANDIN_WORDING=NEWER_WORDING)
    assert [result["verdict"] for result in done.results] == ["unsupported", "unsupported", "pass"]
    assert (done.code, log["group world"]) == (0, 2)


@pytest.mark.slow
def test_a_refusal_that_the_table_lacks_is_a_finding(tmp_path):
    done, _ = rerun(tmp_path, [Case((Call("dist.all_reduce"),), dtype="int16")], STANDIN_WORDING="No such luck: ")
    assert (done.code, [finding["verdict"] for finding in done.new.values()]) == (1, ["error"])


@pytest.mark.slow
def test_what_an_unconfirmed_entry_matches_is_not_tested(tmp_path):
    case = Case((Call("dist.all_to_all_single", (2, 2, 2, 2), {"layout": "channels_last"}),))
    done, _ = rerun(tmp_path, [case])
    assert done.findings["nccl.all_to_all_single-wrong-layout_channels_last"]["state"] == "known"
    assert (done.code, done.run["untested"], [each["masked"] for each in done.results]) == (
        2,
        ["the mode eager"],
        [True],
    )


@pytest.mark.slow
def test_the_doctor_says_what_the_standin_lacks(tmp_path):
    done, _ = on_standin(tmp_path, "doctor", "--deep")
    differences = [line for line in done.out.splitlines() if line.startswith("differs")]
    assert (done.code, len(differences)) == (2, 1), done.out + done.err
    assert "without a CUDA graph" in differences[0]
    assert "NCCL's all-to-alls ignore the strides of channels_last tensors: seen" in done.out
    assert "pass" not in {r["verdict"] for r in done.results if r["mode"] == "inductor_cudagraphs"}


@pytest.mark.slow
def test_one_gpu_also_runs_two_ranks_and_the_headline_says_what_nccl_had(tmp_path):
    flags = ["-k", "dist.all_gather_into_tensor or dtensor.mean", "--modes", "eager"]
    done, log = on_standin(tmp_path, "run", *flags, gpus=1)
    assert (done.code, done.new) == (0, {}), done.out + done.err
    assert "nccl on cuda with one rank and gloo on cuda" in done.out.splitlines()[-3]
    passed = {(r["family"], r["world_size"]) for r in done.results if r["verdict"] == "pass"}
    assert passed == {("collective", 1), ("collective", 2), ("dtensor", 2)}
    assert {line for line in log if line.startswith("set_device")} == {"set_device 0"}
    gloos = "dist.all_gather_into_tensor-eager-error-form_stack"
    assert {r["world_size"] for r in done.results if r["finding"] == gloos} == {2}
    assert 'init_process_group("gloo"' in (done.folder / done.findings[gloos]["repro"]).read_text()
    (again := tmp_path / "again").mkdir()
    assert on_standin(again, "replay", done.folder, gloos, gpus=1)[0].findings[gloos]["state"] == "known"


@pytest.mark.slow
def test_an_unconfirmed_entry_whose_example_cannot_run_excuses_nothing(tmp_path):
    (known := tmp_path / "known.toml").write_text(NEEDS_TWO_RANKS)
    case = Case((Call("dist.all_gather_into_tensor", (2, 2, 2, 2), {"layout": "channels_last"}),), 1)
    stored = stored_run(tmp_path / "cases", [(case, "eager")], "cuda")
    done, _ = on_standin(tmp_path, "run", "--cases-from", stored, "--modes=eager", "--known", known, gpus=1)
    assert (done.code, [finding["verdict"] for finding in done.new.values()]) == (1, ["wrong"])


@pytest.mark.slow
@pytest.mark.parametrize(("gpus", "backend"), [(1, "gloo"), (8, "nccl")])
def test_a_check_has_two_ranks_however_many_gpus_there_are(gpus, backend, tmp_path):
    (file := tmp_path / "forgetful.py").write_text(FORGETS_TO_REDUCE)
    done, _ = on_standin(tmp_path, "check", file, "--modes=eager", gpus=gpus)
    assert (done.code, done.run["settings"]["world_sizes"]) == (1, [2]), done.out + done.err
    assert done.run["environment"]["label"] == f"{backend} on cuda"


@pytest.mark.slow
def test_faults_of_passes_are_known_in_a_gpus_words_and_with_its_estimates(tmp_path):
    done, _ = on_standin(tmp_path, "run", "-k", "ddp-fusion-promotes or overlap_scheduling-error", "--modes=inductor")
    assert (done.code, [each["state"] for each in done.findings.values()]) == (0, ["known"] * 3), done.out + done.err
    assert "mat1 and mat2" in done.findings["dataflow-ddp-fusion-promotes"]["message"]


@pytest.mark.slow
@pytest.mark.parametrize(("gpus", "plan"), [(2, "ddp"), (1, "tensor")])
def test_a_llama_plan_is_right_with_its_backward_pass_on_another_thread(gpus, plan, tmp_path):
    done, _ = on_standin(tmp_path, "check", ROOT / f"examples/llama/plan_{plan}.py", "--modes=eager", gpus=gpus)
    assert (done.code, [result["verdict"] for result in done.results]) == (0, ["pass"]), done.out + done.err


def test_overlap_scheduling_is_tried_only_where_torch_has_its_options():
    overlap = load_passes(ROOT / "cases").passes["overlap_scheduling"]
    assert [overlap.exists_on(release, "cuda") for release in ("2.11.0", "2.12.0")] == [False, True]


@pytest.mark.parametrize("backend", ["nccl", "vendor"])
def test_only_gloo_gets_an_all_to_all_of_the_wrong_dtype(backend, family):
    (traits,) = family.subject(Case((Call("dist.all_to_all_single", options={"invalid": "dtype"}),))).traits
    assert make_backend("cuda", backend).cannot_run(traits)
    assert not make_backend("cuda", "gloo").cannot_run(traits)
