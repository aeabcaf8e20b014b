"""Planted faults that must not get `pass`, `known` or `unsupported`, on real workers."""

import pytest

from conftest import PLANTED, ROOT, case_id, conform, run_script, stored_run
from harness._families.collective.case import Call, Case
from harness._known.entries import load_known

ENTRIES = {entry.id: entry for entry in load_known(ROOT / "cases" / "known.toml")}
STEPPED = ENTRIES["dist.all_reduce-eager-wrong-layout_stepped"]


def one(op, shape=(2, 2), dtype="float32", whole=None, **options):
    return Case((Call(op, shape, options),), dtype=dtype, options=whole or {})


def rerun(folder, cases, *flags, mode="eager", env=None):
    source = stored_run(folder / "cases", [(case, mode) for case in cases])
    return conform("run", "--cases-from", source, "--modes", mode, *flags, out=folder / "run", env=env)


def fate(done, case):
    """The verdict, and the state of the finding that it went to."""
    result = next(result for result in done.results if result["case"] == case_id(case))
    return result["verdict"], done.findings[result["finding"]]["state"] if result["finding"] else None


STRIDED_GRADIENT = {"grad": "inputs", "grad_layout": "stepped"}
MIXED = Call("nn.all_reduce", (2, 2), {"odd_layout": "transposed"})
BESIDE_A_KNOWN_CALL = Case((Call("dist.broadcast", (3,), {"layout": "stepped"}), MIXED))
TWO_KNOWN = one("dist.all_reduce", (3,), "bool", layout="stepped")
BLINDED = {"shape": (1, 3, 1, 3), "dim": -2, "after": "add"}


def written_again_on_one_rank(first):
    """Only rank 1 hands the first result to an all-reduce, which meets the known fault of stepped tensors."""
    second = Call("dist.all_reduce", (2, 2), {"layout": "stepped", "source": "odd_previous"})
    return Case((first, second), options={"grad": "weights", "odd_rank": 1})


HIDING = {
    "the same cause in a call that was right": (Case((MIXED,)), "wrong", "new"),
    "beside a known call with the same cure": (BESIDE_A_KNOWN_CALL, "wrong", "new"),
    "before a known call that one rank feeds": (written_again_on_one_rank(MIXED), "wrong", "new"),
    "a gradient of another operation": (one("nn.all_reduce", whole=STRIDED_GRADIENT), "wrong", "new"),
    "what the cure leaves": (one("nn.gather", whole=STRIDED_GRADIENT), "wrong", "new"),
    "beneath the cure": (one("dist.scatter", out_layout="stepped"), "wrong", "new"),
    "beneath the cure, with steps": (one("dist.scatter", after="add", out_layout="transposed"), "wrong", "new"),
    "where steps blind the prediction": (one("funcol.all_gather_tensor", dtype="int8", **BLINDED), "wrong", "new"),
    "another error in a known one's words": (one("funcol.permute_tensor", dtype="int8"), "error", "new"),
    "wrong values behind a known error": (one("funcol.permute_tensor", dtype="uint8"), "error", "new"),
    "a typo for a rejection": (one("dist.all_gather_into_tensor", invalid="dtype"), "error", "new"),
    "one rank accepts": (one("dist.all_gather", invalid="dtype"), "accepted", "new"),
    "one rank hangs": (one("dist.all_to_all_single", invalid="dtype"), "hang", "new"),
    "control: a known fault": (one("dist.reduce", layout="stepped"), "wrong", "known"),
    "control: a known fault with steps": (one("funcol.all_gather_tensor", **BLINDED), "wrong", "known"),
    "control: a known fault in the right shape": (
        one("funcol.all_gather_tensor", (1, 2, 2, 2), whole={"grad": "inputs"}, dim=-2),
        "wrong",
        "known",
    ),
    "control: a known error": (one("funcol.permute_tensor"), "error", "known"),
    "control: two known faults in one call": (TWO_KNOWN, "wrong", "known"),
    "control: a known call that one rank feeds": (
        written_again_on_one_rank(Call("funcol.all_reduce", (2, 2))),
        "wrong",
        "known",
    ),
    "control: every rank rejects": (one("dist.reduce_scatter_tensor", invalid="longer"), "pass", None),
    "control: only the group rejects": (
        one("dist.all_gather_into_tensor", group="last", invalid="longer"),
        "pass",
        None,
    ),
}


@pytest.fixture(scope="module")
def hiding(tmp_path_factory):
    cases = [case for case, _, _ in HIDING.values()]
    return rerun(tmp_path_factory.mktemp("hiding"), cases, "--preload", PLANTED / "behind_known.py", "--timeout", "2")


@pytest.mark.parametrize("name", HIDING)
def test_a_fault_cannot_hide(hiding, name):
    case, *expected = HIDING[name]
    assert fate(hiding, case) == tuple(expected)
    assert hiding.code == 1


def test_the_last_screen_starts_with_silent_faults(hiding):
    verdicts = [line.split()[1] for line in hiding.out.splitlines() if line.startswith(("NEW ", "known "))]
    assert verdicts == sorted(verdicts, key=lambda verdict: verdict != "wrong") != sorted(verdicts)


@pytest.mark.slow
def test_a_fault_beneath_a_known_one_has_a_repro(hiding):
    (finding,) = [finding for finding in hiding.new.values() if finding["op"] == "nn.gather"]
    assert "x.grad is tensor([" in run_script(hiding.folder / finding["repro"]).stderr


@pytest.mark.slow
def test_the_repro_of_a_bad_rejection_fails(hiding):
    (finding,) = [finding for finding in hiding.new.values() if finding["op"] == "dist.all_gather_into_tensor"]
    failed = run_script(hiding.folder / finding["repro"])
    assert failed.returncode != 0
    assert "NameError" in failed.stderr


def entry_for(op, **changes):
    own = {"id": op, "ops": [op], "fix": "", "witness": one(op, (2,), layout="stepped")}
    return STEPPED.model_copy(update={**own, **changes})


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    """A user's own entries, on a stock release."""
    folder = tmp_path_factory.mktemp("listed")
    mended = {"traits": [], "seen_on": ["2.12.1"]}
    entries = [
        entry_for("dist.broadcast", traits=[], seen_on=[], witness=one("dist.broadcast")),
        entry_for("dist.gather", **mended, verdicts=["hang"], witness=one("dist.gather")),
        entry_for("dist.reduce", seen_on=[]),
        entry_for("dist.all_reduce"),
        entry_for("nn.scatter", seen_on=["2.8.0", "!2.12.1"]),
    ]
    (folder / "known.toml").write_text("\n".join(entry.to_toml() for entry in entries))
    cases = [entry.witness for entry in entries[:2]] + [case for case, *_ in LISTED.values()]
    return rerun(folder, cases, "--known", folder / "known.toml")


LISTED = {
    "a release that the entry lists": (one("dist.all_reduce", layout="stepped"), "wrong", "known", False),
    "an entry that lists none": (one("dist.reduce", layout="stepped"), "wrong", "known", True),
    "the same, but its example passes": (one("dist.broadcast", layout="stepped"), "wrong", "new", False),
    "a hang whose example passes skips nothing": (one("dist.gather", (3,)), "pass", None, False),
    "a fault that comes back": (one("nn.scatter", layout="stepped"), "wrong", "new", False),
}


@pytest.mark.parametrize("name", LISTED)
def test_an_entry_applies_by_its_releases(listed, name):
    case, *expected = LISTED[name]
    masked = next(result["masked"] for result in listed.results if result["case"] == case_id(case))
    assert [*fate(listed, case), masked] == expected


def test_a_stock_release_starts_no_control_and_an_example_that_passes_is_fixed(listed):
    assert ("Starting stock" in listed.out, listed.findings["dist.gather"]["state"]) == (False, "fixed")


LAPSES = """
import itertools, os, pathlib, signal, time
import torch.distributed as dist

def every(name, period, harm):
    stock, calls = getattr(dist, name), itertools.count(1)

    def call(*arguments, **keywords):
        if next(calls) == period and dist.get_rank() == 1:
            harm()
        return stock(*arguments, **keywords)

    setattr(dist, name, call)

def once():
    if not (mark := pathlib.Path(__file__).with_name("hung")).exists():
        mark.touch()
        time.sleep(3600)

every("all_reduce", 4, lambda: time.sleep(3600))
every("broadcast", 4, once)
every("reduce", 4, lambda: os.kill(os.getpid(), signal.SIGSEGV))
"""


@pytest.mark.slow
def test_one_hang_is_a_notice_and_those_that_keep_coming_are_a_finding(tmp_path):
    (tmp_path / "lapses.py").write_text(LAPSES)
    cases = [one(op, (size,)) for op in ("dist.all_reduce", "dist.broadcast", "dist.reduce") for size in range(2, 13)]
    done = rerun(tmp_path, cases, "--preload", tmp_path / "lapses.py", "--timeout", "2")
    assert set(done.new) == {"dist.all_reduce-hang-intermittent", "dist.reduce-crash-intermittent"}
    hang = done.new["dist.all_reduce-hang-intermittent"]
    assert (hang["verdict"], hang["hit_rate"]) == ("hang", 3 / 13)  # the third comes in the tenth case
    assert hang["message"].startswith("3 of 13 runs")
    assert [result["op"] for result in done.results if result["hangs"]] == ["dist.all_reduce"] * 3 + ["dist.broadcast"]
    assert sum(notice.startswith("hang in dist.broadcast") for notice in done.run["notices"]) == 1


def test_a_call_that_starts_to_be_refused_is_a_regression(tmp_path):
    (tmp_path / "refusing.py").write_text("""
import torch.distributed.nn.functional as nn

def all_reduce(*arguments, **keywords):
    raise NotImplementedError("no non-contiguous tensors today")

def all_gather(tensor, group):
    return tensor.is_contiguous_

nn.all_reduce, nn.all_gather = all_reduce, all_gather
del nn.broadcast
""")
    cases = [one(op, layout="transposed") for op in ("nn.all_reduce", "nn.broadcast", "nn.all_gather")]
    done = rerun(tmp_path, cases, "--preload", tmp_path / "refusing.py")
    assert [fate(done, case)[0] for case in cases] == ["unsupported", "unsupported", "error"]
    assert [fate(done, case)[1] for case in cases] == ["new"] * 3
    refusal = next(result for result in done.results if result["op"] == "nn.all_reduce")
    assert refusal["message"] == "NotImplementedError: no non-contiguous tensors today"
    assert refusal["reason"] == "this memory layout is refused"
    diff = conform("diff", tmp_path / "cases", done.folder)
    assert diff.code == 1
    assert "regressed: nn.all_reduce refuses" in diff.out
    assert "regressed: nn.broadcast refuses" in diff.out


@pytest.mark.parametrize(
    "variable", ["TORCHDYNAMO_DISABLE", pytest.param("TORCH_COMPILE_DISABLE", marks=pytest.mark.slow)]
)
def test_compiled_modes_do_not_start_with_compiling_off(variable, tmp_path):
    done = rerun(tmp_path, [STEPPED.witness], mode="aot_eager", env={variable: "1"})
    assert (done.code, done.results) == (2, [])
    assert f"{variable}=1 turns compiling off" in done.err


@pytest.mark.slow
def test_an_eager_run_with_compiling_off_blames_no_compiled_layer(tmp_path):
    done = rerun(tmp_path, [STEPPED.witness], "--strict", env={"TORCHDYNAMO_DISABLE": "1"})
    (finding,) = done.new.values()
    assert {rung["mode"] for rung in finding["ladder"] if rung["verdict"] != "unknown"} == {"eager"}


@pytest.mark.slow
def test_inductors_bools_are_one_fault_however_they_show(tmp_path):
    cases = [
        one("funcol.reduce_scatter_tensor", (0,), "bool"),
        one("funcol.reduce_scatter_tensor", (2,), "bool", {"odd_eager": "yes"}),
        one("dist.all_gather", (2,), "bool", {"odd_eager": "yes"}),
    ]
    done = rerun(tmp_path, cases, mode="inductor")
    assert sorted(result["verdict"] for result in done.results) == ["crash", "crash", "wrong"]
    assert (done.code, list(done.findings)) == (
        0,
        ["funcol.reduce_scatter_tensor-inductor-wrong-dtype_bool-reduce_max"],
    )


@pytest.mark.slow
def test_no_cached_graph_stands_in_for_a_pass_that_was_edited(tmp_path):
    (tmp_path / "preload.py").write_text("""
import my_pass, torch._inductor.compile_fx as inductor

stock = inductor.post_grad_passes
inductor.post_grad_passes = lambda module, *rest, **keywords: (my_pass.run(module), stock(module, *rest, **keywords))
""")
    sabotage = """
def run(module):
    for node in module.graph.nodes:
        node.args = tuple({!r} if argument == "sum" else argument for argument in node.args)
"""
    case, env = one("funcol.all_reduce"), {"PYTHONPATH": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    for reduction, verdict in (("sum", "pass"), ("max", "wrong")):
        (tmp_path / "my_pass.py").write_text(sabotage.format(reduction))
        (folder := tmp_path / reduction).mkdir()
        flags = ["--preload", tmp_path / "preload.py"]
        done = rerun(folder, [case], *flags, mode="inductor", env={**env, "TORCHINDUCTOR_FX_GRAPH_CACHE": "1"})
        assert fate(done, case)[0] == verdict


@pytest.mark.slow
def test_inductor_reorder_runs_its_passes(tmp_path):
    (tmp_path / "spy.py").write_text(f"""
from torch._inductor import comms

def spy(name, stock):
    setattr(comms, name, lambda nodes: (open({str(tmp_path / "passes")!r}, "a").write(name + " "), stock(nodes))[1])

for name in ("reorder_communication_preserving_peak_memory", "sink_waits_iterative"):
    spy(name, getattr(comms, name))
""")
    case = Case((Call("funcol.all_reduce", options={"after": "add"}), Call("funcol.all_gather_tensor")))
    done = rerun(tmp_path, [case], "--preload", tmp_path / "spy.py", mode="inductor_reorder")
    assert fate(done, case) == ("pass", None)
    assert len(set((tmp_path / "passes").read_text().split())) == 2
