"""`conform check` on training files, with real workers."""

from fnmatch import fnmatchcase

import pytest
import training_files as files

from conftest import ROOT, conform, run_script

LLAMA = ROOT / "examples" / "llama"
KNOWN = "training-pending-input-gradient"


@pytest.fixture(scope="module")
def eager(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    silent = {"zero_gradients": "def loss(model, x, y): return 0 * model(x).mean()\n"}
    written = files.write(folder / "files", files.RIGHT | files.WRONG | files.UNJUDGED | silent)
    return conform("check", *written, "--modes=eager", "--strict", out=folder / "run")


def result(done, name, mode="eager"):
    (found,) = [each for each in done.results if (each["op"], each["mode"]) == (name, mode)]
    return found


def finding(done, name):
    (found,) = [each for each in done.findings.values() if each["op"] == name]
    return found


@pytest.mark.parametrize("name", files.RIGHT)
def test_a_right_plan_passes_with_its_error_beside_its_allowance(eager, name):
    own = result(eager, name)
    assert own["verdict"] == "pass", own["message"]
    assert "allowed" in own["message"]
    assert {each["step"] for each in own["errors"]} == {1, 2, 3}


@pytest.mark.parametrize("name", files.WRONG)
def test_a_mistake_is_caught_and_placed(eager, name):
    _, place, words = files.WRONG[name]
    own = finding(eager, name)
    assert (result(eager, name)["verdict"], own["where"][0]) == ("wrong", place)
    assert words in own["message"]


@pytest.mark.parametrize("name", files.UNJUDGED)
def test_what_cannot_be_judged_gets_a_message_and_no_verdict(eager, name):
    (line,) = [line for line in eager.err.splitlines() if f"/{name}.py " in line]
    assert files.UNJUDGED[name][1] in line
    assert not [each for each in eager.results if each["op"] == name]


def test_agreeing_on_no_gradient_is_no_pass(eager):
    assert result(eager, "zero_gradients")["verdict"] == "unknown"


def test_verdicts_come_first_and_a_users_mistake_gets_no_issue_draft(eager):
    verdicts, _, rest = eager.out.partition("Looking for the causes, for at most 600 s.")
    assert all(f" {name}, eager, 2 ranks" in verdicts for name in files.RIGHT | files.WRONG)
    assert (eager.code, rest.count("\nNEW "), (eager.folder / "issues").exists()) == (1, len(files.WRONG), False)
    assert "mixed_precision" in finding(eager, "undeclared_precision")["whose"]


def test_the_report_draws_each_layer_and_step(eager):
    page, errors = (eager.folder / "report.html").read_text(), finding(eager, "only_in_step_three")["errors"]
    assert {(each["layer"], each["step"]) for each in errors if each["error"] > each["allowance"]} == {("up", 3)}
    assert page.count('<td title="the gradient of up.weight" class="new">') >= 2


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.slow)])
def test_sixteen_bits_tell_rounding_from_a_mistake(dtype, tmp_path):
    chosen = {"ddp": "", "tensor": files.MLP.format(12) + files.TENSOR, "forgotten": files.WRONG["forgotten"]}
    flags = ["--modes=eager", f"--dtype={dtype}", "--steps=2", "--strict"]
    done = conform("check", *files.write(tmp_path, chosen), *flags, out=tmp_path / "run")
    assert [each["verdict"] for each in done.results] == ["pass", "pass", "wrong"]
    assert f"2 steps in {dtype}" in result(done, "ddp")["message"]
    assert finding(done, "forgotten")["where"] == ["norm.weight"]


ONLY_WHOLE = """
def parallelize(model, world_size, device): return by_hand(model)
class Act(nn.Module):
    def forward(self, x):
        return x.tanh() * (1.5 if torch.compiler.is_compiling() and not self._forward_hooks else 1)
def model(): return layers(act=Act())
"""
CHOOSES_ANOTHER = """
class Plain(nn.Module):
    def forward(self, x): return x.sin() + 1
def model(): return layers(act=Act(), plain=Plain())
def modules_to_compile(model): return [model.plain]
"""
COMPILED = {
    "graph_break": files.RIGHT["graph_break"],
    "hidden_by_hooks": ONLY_WHOLE,
    "other_part_chosen": ONLY_WHOLE + CHOOSES_ANOTHER,
    "this_part_chosen": ONLY_WHOLE + "def modules_to_compile(model): return [model.act]\n",
    "nothing_chosen": "def modules_to_compile(model): return []\n",
    "compiles_itself": ONLY_WHOLE + files.PLAN.format("return torch.compile(by_hand(model), backend='aot_eager')"),
}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    return conform("check", *files.write(folder, COMPILED), "--modes=eager,aot_eager", "--strict", out=folder / "run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("graph_break", "pass"),
        ("hidden_by_hooks", "wrong"),
        ("other_part_chosen", "pass"),
        ("this_part_chosen", "wrong"),
        ("nothing_chosen", "unknown"),
        ("compiles_itself", "wrong"),
    ],
)
def test_compiled_verdicts(compiled, name, verdict):
    assert [result(compiled, name, mode)["verdict"] for mode in ("eager", "aot_eager")] == ["pass", verdict]


@pytest.mark.slow
def test_breaks_are_listed_and_watching_hides_no_verdict(compiled):
    line = files.BASE.count("\n") + 3
    assert result(compiled, "graph_break", "aot_eager")["breaks"] == [f"graph_break.py:{line}: it prints"]
    assert "goes away while modules are watched" in finding(compiled, "hidden_by_hooks")["whose"]
    assert not finding(compiled, "hidden_by_hooks")["upstream"]


@pytest.mark.slow
def test_a_repro_fails_with_the_mistake_and_passes_without(tmp_path):
    plan = files.PLAN.format("return by_hand(model, bias=lambda p: None)")
    wrong = {"forgotten": files.RIGHT["imports_a_neighbour"] + plan}
    done = conform("check", *files.write(tmp_path / "files", wrong), "--modes=eager", out=tmp_path / "run")
    script, repro = (done.folder / finding(done, "forgotten")["repro"]).read_text(), tmp_path / "repro.py"
    repro.write_text(script)
    assert "the gradient of bias is never reduced" in run_script(repro).stderr
    repro.write_text(script.replace("by_hand(model, bias=", "by_hand(model, other="))
    assert (mended := run_script(repro)).returncode == 0, mended.stderr
    own = ["--file", finding(done, "forgotten")["spec"]["file"]]
    replayed = conform("replay", done.folder, finding(done, "forgotten")["id"], *own, out=tmp_path / "again")
    assert (replayed.code, list(replayed.findings)) == (1, list(done.findings))


@pytest.mark.slow
def test_a_search_runs_the_llama_and_excuses_only_the_known_fault(tmp_path):
    flags = ["--families=training", "--world-sizes=2,4", "--modes=eager,aot_eager"]
    done = conform("run", *flags, out=tmp_path / "run")
    assert done.code == 0, done.out + done.err
    assert {each["op"] for each in done.results} == {path.stem for path in LLAMA.glob("[pf]*_*.py")}
    assert {each["verdict"] for each in done.results if each["op"].startswith("plan_")} == {"pass"}
    assert {name: each["state"] for name, each in done.findings.items()} == {KNOWN: "known"}


@pytest.mark.slow
def test_a_second_fault_beneath_the_known_one_is_new(tmp_path):
    """The same parameter is off, so only the cure can tell."""
    (tmp_path / "twin.py").write_text(
        "import torch, torch.distributed as dist\n"
        "original = torch.nn.Embedding.forward\n"
        "def forward(self, x):\n"
        "    y = original(self, x)\n"
        "    if dist.get_world_size() > 1: y.register_hook(lambda g: 2 * g)\n"
        "    return y\n"
        "torch.nn.Embedding.forward = forward\n"
    )
    flags = ["--families=training", "-k", "fault_pending", "--world-sizes=2", "--modes=aot_eager"]
    done = conform("run", *flags, f"--preload={tmp_path / 'twin.py'}", out=tmp_path / "run")
    assert (done.code, [each["where"][0] for each in done.new.values()]) == (1, ["embed.weight"])
    assert KNOWN not in done.findings


@pytest.mark.slow
def test_a_users_file_is_told_of_the_known_fault_and_still_fails(tmp_path):
    done = conform("check", LLAMA / "fault_pending_input.py", "--modes=aot_eager", out=tmp_path / "run")
    (own,) = done.new.values()
    assert (done.code, own["fix"], own["upstream"]) == (1, "pending_input_gradients", True)


@pytest.mark.slow
def test_mistakes_in_the_llamas_plans_are_placed_in_bfloat16(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from planted_plans import MISTAKES, write

    names = [name for name in MISTAKES if not name.endswith("_2d")]
    flags = ["--modes=eager", "--dtype=bfloat16", "--strict", "--budget=10m"]
    done = conform("check", *write(tmp_path / "plans", names), *flags, out=tmp_path / "run")
    assert [name for name in names if not fnmatchcase(finding(done, name)["where"][0], MISTAKES[name].place)] == []
