"""The dtensor family on real ranks: what gets each verdict, and what must not."""

import shutil
import sys
from dataclasses import replace

import pytest

from conftest import PLANTED, ROOT, UNDER_TEST, XLA_PYTHON, conform, dtensor_case, run_script, stored_run
from harness._families.dtensor.case import Call, Case, Operand
from harness._known.entries import load_known

case = dtensor_case
ENTRIES = [entry for entry in load_known(ROOT / "cases" / "known.toml") if entry.family == "dtensor"]
WITH_GRADIENT = {"incoming": ("S0",)}

RIGHT = {
    **{f"identity on {how}": case("x0.clone()", (5, 2), how) for how in ("R", "S0", "S1", "Psum", "Pavg", "Pmin")},
    "empty shards": case("x0.sum(0)", (1, 3), "S0"),
    "sharded twice": case("x0.redistribute(placements=to)", (5, 3), "S0 S0", mesh=(2, 1), to=("S1", "R")),
    "rounding": case("x0.sum()", (301,), "Psum", dtype="bfloat16"),
    "gradient": case("x0.sin()", (5,), "Pavg", **WITH_GRADIENT),
    "rounded anew for the gradient": replace(
        (wide := case("x0.logsumexp(0)", (1,), "Psum", mesh=(3,), incoming=("R",))),
        operands=(replace(wide.operands[0], values="-166"),),
    ),
    "a write through a view": case("x0[:, 1:].mul_(3)", (3, 3), "S0"),
}
FAULTY = {
    "aten.tanh": case("torch.tanh(x0)", (5, 3, 4), "Pavg", dtype="float64"),
    "aten.cosh": case("x0.cosh()", (2,), "R"),
    "aten.atan": case("x0.atan()", (2,), "S0"),
    "aten.asinh": case("x0.asinh()", (2,), "S0"),
    "aten.erf": case("x0.erf()", (2,), "S0"),
    "aten.sigmoid_backward": case("x0.sigmoid()", (2,), "S0", **WITH_GRADIENT),
    "aten.trunc": case("x0.trunc()", (2,), "S0"),
    "aten.frac": case("x0.neg().frac()", (), "R"),
    "aten.floor": case("x0.floor()", (4,), "S0"),
    "aten.fill_": case("x0.fill_(2)", (2,), "S0"),
    "aten.expm1": case("torch.expm1(x0)", (2,), "S0"),
    "aten.sinh": case("torch.sinh(x0)", (2,), "S0"),
    "aten.huber_loss": case("F.huber_loss(x0, x0 * 0)", (3,), "S0"),
}
SLIGHTLY_OFF, WHEN_TRACED = case("x0.exp2()", (2,), "S0"), case("x0.sinc()", (2,), "S0")
WITH_A_STRAY_CRASH = case("torch.erfc(x0)", (2,), "S0")
THE_SAME_RULE = case("F.tanhshrink(x0)", (2,), "Psum")
THE_SAME_OP = case("x0.atan()", (2,), "Psum")
UNSUPPORTED = {
    "no sharding rule": case("torch.histogram(x0, 2)", (2,), "S0"),
    "too many placements": case("x0.ceil()", (2,), "S0"),
    "on plain tensors too": case("torch.log1p(x0.abs())", (2,), "S0"),
}
KNOWN = case("F.mse_loss(x0, x0 * 0)", (3,), "S0")
AFTER_KNOWN = replace(KNOWN, calls=(*KNOWN.calls, Call("dtensor.tanh", "(y0 / 8).tanh()")))
KNOWN_UNREAD = Case(
    (2,),
    (Operand((), "0", ("R",), "int64"), Operand((2, 3), "1 -7 2", ("S0",)), Operand((3,), "7 0.5 2", ("S0",))),
    (Call("dtensor.embedding", "F.embedding(x0, x1)"), Call("dtensor.mse_loss", "F.mse_loss(y0, x2)")),
)
LEAVES_LOSS_PARALLEL_ON = case("with loss_parallel():\n    y = x0.trunc()\ny", (2,), "S0")
AFTER_LOSS_PARALLEL = case("x0.log_softmax(1)", (2, 2), "R")
DERIVED_WRITES = {  # with the verdict under the fix
    case("x0.masked_fill_(x0 > 0, x0.sum())", (3,), "Psum"): "pass",
    Case(
        (2,),
        (Operand((1,), "-8", ("S0",), "int64"), Operand((1,), "-1", ("R",), "int64")),
        (Call("dtensor.floor_divide", "x0.floor_divide_(x1)"),),
    ): "unsupported",  # DTensor refuses to copy to a sharded dimension of length 1
}


def rerun(folder, dtensors, cases, *flags):
    source = stored_run(folder / "cases", [(dtensors.subject(each), mode) for each, mode in cases])
    return conform("run", "--cases-from", source, *flags, out=folder / "run", env={"DIED_ONCE": str(folder / "died")})


@pytest.fixture(scope="module")
def planted(dtensors, tmp_path_factory):
    others = [SLIGHTLY_OFF, WHEN_TRACED, THE_SAME_RULE, AFTER_KNOWN, LEAVES_LOSS_PARALLEL_ON, AFTER_LOSS_PARALLEL]
    others += [WITH_A_STRAY_CRASH, THE_SAME_OP, KNOWN_UNREAD]
    cases = [(each, "eager") for each in (KNOWN, *RIGHT.values(), *FAULTY.values(), *UNSUPPORTED.values(), *others)]
    cases += [(WHEN_TRACED, "aot_eager"), (RIGHT["gradient"], "aot_eager")]
    flags = ["--modes", "eager,aot_eager", "--preload", PLANTED / "on_dtensors.py"]
    folder = tmp_path_factory.mktemp("dtensor")
    own = shutil.copytree(ROOT / "cases", folder / "own")  # a stored block of code runs only if it is an extra
    with (own / "dtensor.toml").open("a") as file:
        file.write(f"[[extra]]\nop = 'own'\ncode = ['''{LEAVES_LOSS_PARALLEL_ON.calls[0].code}''']\nshapes = [[[2]]]\n")
    done = rerun(folder, dtensors, cases, *flags, "--cases", own)
    results = {(each["case"], each["mode"]): each for each in done.results}
    done.of = lambda case, mode="eager": results[dtensors.subject(case).id, mode]
    return done


@pytest.mark.parametrize("name", RIGHT)
def test_what_is_right_passes(planted, name):
    assert planted.of(RIGHT[name])["verdict"] == "pass"


@pytest.mark.parametrize("op", FAULTY)
def test_a_fault_is_new_and_its_step_is_named(planted, op):
    finding = planted.new[planted.of(FAULTY[op])["finding"]]
    assert finding["verdict"] == {"aten.trunc": "error", "aten.expm1": "error", "aten.frac": "crash"}.get(op, "wrong")
    assert finding["where"][0] == op


def finding_script(done, finding):
    return (done.folder / finding["repro"]).read_text()


def test_an_error_of_a_ten_thousandth_is_no_rounding(planted):
    assert planted.of(SLIGHTLY_OFF)["finding"] in planted.new


def test_compiled_values_and_gradients_are_compared(planted):
    verdicts = [planted.of(WHEN_TRACED, mode)["verdict"] for mode in ("eager", "aot_eager")]
    assert (verdicts, planted.of(RIGHT["gradient"], "aot_eager")["verdict"]) == (["pass", "wrong"], "pass")


def test_one_rule_is_one_finding_with_a_plain_case(planted):
    name = planted.of(FAULTY["aten.tanh"])["finding"]
    assert planted.of(THE_SAME_RULE)["finding"] == name
    (operand,) = planted.new[name]["spec"]["operands"]
    assert (operand["shape"], operand["placements"], operand.get("dtype")) == ([], ["Psum"], None)


def test_one_op_is_one_finding_however_its_operands_lie(planted):
    assert planted.of(THE_SAME_OP)["finding"] == planted.of(FAULTY["aten.atan"])["finding"]


@pytest.mark.parametrize("words", UNSUPPORTED)
def test_what_is_not_judged_says_why(planted, words):
    result = planted.of(UNSUPPORTED[words])
    assert (result["verdict"], words in result["reason"]) == ("unsupported", True)


def test_a_stray_crash_on_plain_tensors_excuses_nothing(planted):
    assert (planted.folder.parent / "died").exists()
    assert planted.of(WITH_A_STRAY_CRASH)["finding"] in planted.new


def test_a_known_step_excuses_no_other(planted):
    assert planted.findings[planted.of(KNOWN)["finding"]]["state"] == "known"
    assert planted.of(AFTER_KNOWN)["finding"] in planted.new


def test_a_fix_tells_a_known_fault_whose_step_cannot_be_read(planted):
    assert planted.of(KNOWN_UNREAD)["finding"] == planted.of(KNOWN)["finding"]


def test_every_entry_that_is_offered_loads(planted, tmp_path):
    (tmp_path / "known.toml").write_text("\n".join(["format = 1", *(each["entry"] for each in planted.new.values())]))
    assert [entry.id for entry in load_known(tmp_path / "known.toml")] == list(planted.new)


def test_an_error_leaves_nothing_behind_for_the_next_case(planted):
    assert [planted.of(each)["verdict"] for each in (LEAVES_LOSS_PARALLEL_ON, AFTER_LOSS_PARALLEL)] == ["error", "pass"]


@pytest.mark.slow
def test_a_repro_fails_with_the_fault_and_not_without(planted, tmp_path):
    (tmp_path / "numpy.py").write_text("raise ModuleNotFoundError('a repro needs only torch', name='numpy')")
    script = finding_script(planted, planted.new[planted.of(FAULTY["aten.tanh"])["finding"]])
    (tmp_path / "with.py").write_text(script)
    (tmp_path / "without.py").write_text(script.replace("@handles(aten.tanh.default)", ""))
    faulty, mended = (run_script(tmp_path / f"{each}.py") for each in ("with", "without"))
    assert (faulty.returncode, "AssertionError: rank" in faulty.stderr, mended.returncode) == (1, True, 0)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--fix"]])
def test_each_witness_shows_its_own_fault_and_each_fix_mends_it(dtensors, flags, tmp_path):
    entries = [e for e in ENTRIES if "2.13.0" in e.seen_on and (e.fix or not flags)]
    modes = ["eager", "aot_eager", "inductor"] if flags else ["eager", "aot_eager"]
    cases = [(e, m) for e in entries for m in (modes if flags else [next(filter(e.covers_mode, modes), "inductor")])]
    done = rerun(
        tmp_path,
        dtensors,
        [(e.witness, mode) for e, mode in cases],
        "--python",
        sys.executable,
        "--world-sizes",
        "2,3,4",
        *flags,
    )
    results = {(each["case"], each["mode"]): each for each in done.results}
    found = [results[dtensors.subject(e.witness).id, mode].get("finding") for e, mode in cases]
    assert found == [None if flags else e.id for e, _ in cases]
    assert not flags or {each["verdict"] for each in done.results} <= {"pass", "graph-break"}


@pytest.mark.slow
def test_every_in_place_op_with_a_derived_rule_is_one_fault_with_one_fix(dtensors, tmp_path):
    cases = [(each, "eager") for each in DERIVED_WRITES]
    outcomes = []
    for name, flags in {"stock": [], "fixed": ["--fix"]}.items():
        (tmp_path / name).mkdir()
        done = rerun(tmp_path / name, dtensors, cases, "--python", sys.executable, *flags)
        assert not done.new
        outcome = {each["case"]: each["verdict" if flags else "finding"] for each in done.results}
        outcomes.append([outcome[dtensors.subject(each).id] for each in DERIVED_WRITES])
    assert outcomes == [["dtensor-derived-in-place"] * len(cases), [*DERIVED_WRITES.values()]]


@pytest.mark.slow
@pytest.mark.skipif(not XLA_PYTHON, reason="needs the older torch that comes with torch-xla")
def test_the_fixes_break_nothing_on_an_older_torch(dtensors, tmp_path):
    plain = [each for name, each in RIGHT.items() if name != "rounded anew for the gradient"]  # no rule there
    cases = [(each, "eager") for each in (*plain, case("x0.fill_(2)", (2,), "Psum"))]
    done = rerun(tmp_path, dtensors, cases, "--python", XLA_PYTHON, "--device", "cpu", "--fix")
    assert [each["verdict"] for each in done.results] == ["pass"] * len(cases)


@pytest.mark.slow
def test_the_search_finds_a_rule_unaided_and_a_seed_repeats(tmp_path):
    flags = ["--families", "dtensor", "-k", "dtensor.tanh", "--modes", "eager", "--world-sizes", "2,4"]
    flags += ["--python", UNDER_TEST, "--preload", PLANTED / "on_dtensors.py"]
    first, second = (conform("run", *flags, out=tmp_path / name) for name in "ab")
    assert "aten.tanh" in [finding["where"][0] for finding in first.new.values()]
    assert [each["case"] for each in first.results] == [each["case"] for each in second.results]
    assert [2, 2] in [each["spec"]["mesh"] for each in first.results]


KILLS_THE_FIRST_AUDIT = """
import linecache, os, pathlib
from torch.distributed.tensor import DTensor
from_local, killed = DTensor.from_local, pathlib.Path({!r})
def after_a_blow(*arguments, **keywords):
    if "most=" in "".join(linecache.getlines("case.py")) and not killed.exists():
        killed.touch()
        os.kill(os.getpid(), 9)
    return from_local(*arguments, **keywords)
DTensor.from_local = staticmethod(after_a_blow)
"""


@pytest.mark.slow
def test_a_worker_killed_during_an_audit_makes_no_known_fault_new(tmp_path):
    (preload := tmp_path / "blow.py").write_text(KILLS_THE_FIRST_AUDIT.format(str(tmp_path / "killed")))
    flags = ["--families=dtensor", "--modes=eager", "-k", "dtensor-batch-norm-no-channels", "--preload", preload]
    done = conform("run", *flags, out=tmp_path / "run")
    assert (tmp_path / "killed").exists()
    assert {name: each["state"] for name, each in done.findings.items()} == {"dtensor-batch-norm-no-channels": "known"}
