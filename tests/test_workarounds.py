"""Each workaround in known.toml, as the witness changed in the way that it says. These cases must be right."""

from dataclasses import replace

import pytest

from conftest import PLANTED, ROOT, UNDER_TEST, XLA_PYTHON, case_id, conform, stored_run
from harness._families.collective.case import Call, Case
from harness._known.entries import load_known
from harness._run.probe import probe

ENTRIES = [
    entry for entry in load_known(ROOT / "cases" / "known.toml") if entry.workaround and entry.family == "collective"
]


def call(**changes):
    def edit(case):
        last = case.calls[-1]
        fields = {key: changes[key] for key in ("op", "shape") if key in changes}
        options = {**last.options, **{key: value for key, value in changes.items() if key not in fields}}
        options = {key: value for key, value in options.items() if value is not None}
        return case.with_call(len(case.calls) - 1, replace(last, **fields, options=options))

    return edit


def whole(**changes):
    return lambda case: replace(case, **changes)


def wait_for_the_first(case):
    return case.with_call(0, replace(case.calls[0], options={**case.calls[0].options, "wait": "yes"}))


def unchanged(case):
    return case


# By how the workaround's text starts. None is advice not to make the call at all.
EDITS = {
    "Wait for all of the results": call(wait="yes"),
    "Gather the complex tensors": call(op="dist.all_gather", reduce=None),
    "Use `nn.all_gather`": call(op="nn.all_gather", reduce=None),
    "Use groups whose ranks count up": lambda case: replace(call(group="first")(case), world_size=3),
    "Make the tensor contiguous before": call(layout=None),
    "Make each tensor contiguous": call(layout=None, odd_layout=None, out_layout=None),
    "Pass `torch.view_as_real`": whole(dtype="float32"),
    "Make the gradient contiguous": whole(options={"grad": "inputs"}),
    "Ignore the return value": call(check_return=None),
    "Give the tensor the shape (1,)": call(shape=(1,)),
    "Set `torch._functorch.config.": unchanged,  # see the preload below
    "Use `all_reduce`": call(op="dist.all_reduce"),
    "Compile on every rank": lambda case: replace(case, options={k: v for k, v in case.options.items() if k == "grad"}),
    "Call `funcol.all_reduce` for each": call(op="funcol.all_reduce"),
    "Call `funcol.all_reduce`, with the fix": call(name=None),
    "Call `funcol.reduce_scatter_tensor` for each": call(op="funcol.reduce_scatter_tensor", name=None),
    "Make one call for each dtype": call(second_dtype=None),
    "Gather along dimension 0": call(dim=None),
    "Give each kind of collective a manager": call(second=None),
    "Skip the call": None,
    "Reduce the values as uint8": whole(dtype="uint8"),
    "Call `dist.all_gather` for each": call(op="dist.all_gather"),
    "Pass the concatenated form": lambda case: case.with_call(0, Call(case.calls[0].op)),
    "Return the result": call(result=None),
    "Call `funcol.wait_tensor`": wait_for_the_first,
    "Call `funcol.all_to_all_single`": call(name=None),
    "Compile with `dynamic=False`": whole(options={}),
    "Reduce the real and imaginary": lambda case: Case((Call("dist.all_reduce"),) * 2),
}


def edit_for(entry):
    (edit,) = [edit for start, edit in EDITS.items() if entry.workaround.startswith(start)]
    return edit


def test_every_workaround_is_listed_here():
    assert {edit_for(entry) for entry in ENTRIES} == set(EDITS.values())


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["gloo", "nccl", pytest.param("xla", marks=pytest.mark.xla)])
def test_workarounds_pass(backend, tmp_path):
    if backend == "xla" and not XLA_PYTHON:
        pytest.skip("needs torch-xla; `make test-slow` sets it up")
    modes = ["eager", "openxla"] if backend == "xla" else ["eager", "aot_eager", "inductor"]
    release = "2.9.0" if backend == "xla" else probe(UNDER_TEST, "cpu", None, None)["torch"]
    ours = [e for e in ENTRIES if (e.backends or ["gloo"])[0].startswith(backend) and e.applies_to(release)]
    cases = [(edit_for(e)(e.witness), mode) for e in ours if edit_for(e) for mode in filter(e.covers_mode, modes)]
    settings = [entry.workaround.split("`")[1] for entry in ENTRIES if edit_for(entry) is unchanged]
    (tmp_path / "settings.py").write_text("\n".join(["import torch._functorch.config", *settings]))
    flags = ["--device=xla", "--python", XLA_PYTHON, "--fix"] if backend == "xla" else ["--python", UNDER_TEST]
    standin = ["--device=cuda", "--preload", PLANTED / "cuda_standin.py", "--baseline=none"]
    flags += standin if backend == "nccl" else ["--preload", tmp_path / "settings.py"]
    flags += ["--strict", "--cases-from", stored_run(tmp_path / "cases", cases)]
    done = conform("run", *flags, out=tmp_path / "run", env={"STANDIN_LOG": str(tmp_path / "log")})
    assert done.code == 0, done.out + done.err
    assert len(done.results) == len({(case_id(case), mode) for case, mode in cases})
    assert {result["verdict"] for result in done.results} <= {"pass", "graph-break"}
