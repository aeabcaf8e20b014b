"""What `conform check` says of a failure: where it is, and whose. And the ways into it from a user's project."""

import subprocess
import sys

import pytest
import training_files

import harness
from conftest import command, conform, run_script

HEAD = "import torch, torch.distributed as dist\n"
ONES = "def inputs(rank, world_size, device): return [torch.ones(8)]\n"
FILES = {
    "column": "def inputs(rank, world_size, device): return [torch.arange(12.0).view(3, 4) + rank]\n"
    "def program(x):\n    dist.all_reduce(y := x.sum())\n"
    "    dist.all_reduce(x[:, 0])\n    dist.all_reduce(y)\n    return x\n",
    "column_and_own_bug": "def inputs(rank, world_size, device): return [torch.arange(12.0).view(3, 4)]\n"
    "def program(x):\n    dist.all_reduce(x[:, 0])\n    return x + torch.compiler.is_compiling()\n",
    "lonely": ONES
    + "def program(x):\n    dist.all_reduce(x)\n    if dist.get_rank() == 0:\n        dist.all_reduce(x)\n",
    "mismatch": ONES
    + "def program(x):\n    if dist.get_rank():\n        dist.all_reduce(x.repeat(500))\n"
    + "    else:\n        dist.all_reduce(x)\n",
    "own_bug": ONES + "def program(x): return x + 1\ndef expected(*_): return torch.ones(8)\n",
    "chance": ONES + "def program(x): return torch.dropout(x, 0.5, True)\ndef expected(*_): return torch.ones(8)\n",
    "rounds": "def inputs(*_): return [torch.randn(64, 64).bfloat16()]\n"
    "def program(x):\n    y = x.float() if torch.compiler.is_compiling() else x\n"
    "    return ((y * y + y) @ y).bfloat16()\n",
    "wrong_in_bfloat16": "def inputs(*_): return [torch.ones(8).bfloat16()]\n"
    "def program(x): return x * (2 if x.dtype == torch.bfloat16 and not torch.compiler.is_compiling() else 1)\n",
    "chosen": "class Part(torch.nn.Module):\n    def forward(self, x): return x + 1\n"
    "def inputs(*_): return [Part(), torch.ones(2)]\n"
    "def program(part, x): return part(x) + torch.compiler.is_compiling()\n"
    "def modules_to_compile(part, x): return [part]\n",
}


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whose")
    for name, source in FILES.items():
        (folder / f"{name}.py").write_text(HEAD + source)
    flags = ["--modes=eager,aot_eager", "--timeout=2", "--budget=10m"]
    return conform("check", *sorted(folder.glob("*.py")), *flags, out=folder / "run")


def finding(done, name):
    (found,) = [each for each in done.new.values() if each["op"] == name]
    return found


def verdicts(done, name):
    return [each["verdict"] for each in done.results if each["op"] == name]


def has_draft(done, name):
    return (done.folder / "issues" / f"{finding(done, name)['id']}.md").exists()


def test_a_cure_names_the_known_fault_and_its_line_and_clears_the_compiler(checked):
    own = finding(checked, "column")
    assert (own["fix"], own["modes"], own["where"]) == ("gloo_strides", ["eager"], ["column.py:5"])
    assert (checked.code, verdicts(checked, "column"), has_draft(checked, "column")) == (1, ["wrong", "pass"], True)
    assert "dist.all_reduce-eager-wrong-layout_stepped" in own["whose"]


def test_a_cure_that_leaves_something_names_no_fault_and_neither_mode_is_blamed(checked):
    own = finding(checked, "column_and_own_bug")
    assert (own["title"], own["fix"]) == ("column_and_own_bug: eager and aot_eager disagree", "")
    assert not has_draft(checked, "column_and_own_bug")


def test_a_fault_in_eager_that_nothing_cures_is_not_called_upstreams(checked):
    assert "no known fault's fix" in finding(checked, "own_bug")["whose"]
    assert not has_draft(checked, "own_bug")


def test_a_hang_shows_the_ranks_side_by_side(checked):
    assert finding(checked, "lonely")["where"] == ["lonely.py:6"]
    assert "> 2   all_reduce of 8 Float at lonely.py:6   none: it finished" in checked.out


def test_so_does_a_mismatch_that_aborts(checked):
    assert set(finding(checked, "mismatch")["where"]) == {"mismatch.py:5", "mismatch.py:7"}


def test_chance_and_rounding_raise_no_alarm_but_a_fault_of_one_dtype_does(checked):
    assert verdicts(checked, "chance") == ["unknown", "unknown"]
    assert verdicts(checked, "rounds") == ["pass", "pass"]
    assert verdicts(checked, "wrong_in_bfloat16") == ["pass", "wrong"]


def test_a_program_file_chooses_what_is_compiled(checked):
    assert verdicts(checked, "chosen") == ["pass", "pass"]


@pytest.mark.slow
def test_the_repro_of_a_known_fault_shows_it_in_eager(checked, tmp_path):
    script, repro = (checked.folder / finding(checked, "column")["repro"]).read_text(), tmp_path / "repro.py"
    repro.write_text(script)
    assert "torch.compile" not in script
    assert "expected tensor" in run_script(repro).stderr


@pytest.mark.slow
def test_a_run_that_is_killed_before_triage_still_has_its_finding(tmp_path):
    (tmp_path / "own_bug.py").write_text(HEAD + FILES["own_bug"])
    arguments = command("check", tmp_path / "own_bug.py", "--modes=eager", "--out", tmp_path / "run")
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as running:
        assert any(line.startswith("wrong ") for line in running.stdout)
        running.kill()
    conform("report", tmp_path / "run")
    assert (tmp_path / "run" / "summary.md").read_text().startswith("## 1 new finding")


@pytest.mark.slow
def test_triage_keeps_to_its_time_and_says_so(tmp_path):
    (tmp_path / "column.py").write_text(HEAD + FILES["column"])
    done = conform("check", tmp_path / "column.py", "--modes=eager,aot_eager", "--budget=0.001", out=tmp_path / "run")
    assert (done.code, finding(done, "column")["fix"]) == (1, "")
    assert "no time was left" in done.out


@pytest.mark.slow
def test_a_fault_of_the_compiler_is_drafted_and_blamed_on_its_option(tmp_path):
    option = "torch._inductor.config.b2b_gemm_pass"
    (tmp_path / "passes.py").write_text(
        "import torch._dynamo.backends.debugging as d, torch._inductor.config as config, torch\n"
        "original = d.boxed_nop\n"
        "def broken(graph, inputs):\n"
        "    for node in graph.graph.nodes:\n"
        "        if config.b2b_gemm_pass and node.target is torch.ops.aten.sin.default:\n"
        "            node.target = torch.ops.aten.cos.default\n"
        "    return original(graph, inputs)\n"
        "d.boxed_nop = broken\n"
    )
    program = (
        "import passes\n" + ONES + "def program(x): return x.sin()\ndef expected(*_): return torch.ones(8).sin()\n"
    )
    (tmp_path / "step.py").write_text(HEAD + program)
    flags = ["--modes=eager,aot_eager", f"--config={option}=True"]
    done = conform("check", tmp_path / "step.py", *flags, out=tmp_path / "run")
    assert (finding(done, "step")["where"], has_draft(done, "step")) == ([option], True)


def test_check_raises_on_bad_input_and_never_returns_an_empty_list_for_it(tmp_path):
    with pytest.raises(harness.ConformError, match="unknown mode 'fast'"):
        harness.check(tmp_path / "step.py", modes=["fast"], out=tmp_path / "run")


def test_a_project_with_its_own_module_named_harness_can_still_run_pytest(tmp_path):
    (tmp_path / "harness.py").write_text("THEIRS = True\n")
    (tmp_path / "test_theirs.py").write_text("import harness\ndef test_theirs(): assert harness.THEIRS\n")
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_a_projects_own_tests_use_the_function_and_the_fixture(tmp_path):
    chosen = {"right": "", "wrong": training_files.WRONG["forgotten"], "chance": training_files.UNJUDGED["dropout"]}
    training_files.write(tmp_path / "steps", chosen)
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["harness.pytest_plugin"]\n')
    (tmp_path / "test_steps.py").write_text(
        "import harness, pytest, torch\n"
        "def test_right(conform_check): conform_check('steps/right.py', modes=['eager'], dtype=torch.bfloat16)\n"
        "def test_wrong(conform_check): conform_check('steps/wrong.py', modes=['eager'], steps=1)\n"
        "def test_random(conform_check): conform_check('steps/chance.py', modes=['eager'])\n"
        "def test_function():\n"
        "    (finding,) = harness.check('steps/wrong.py', modes=['eager'], world_sizes=[3], out='run')\n"
        "    assert (finding.where, finding.world_size, finding.repro.exists()) == (['norm.weight'], 3, True)\n"
    )
    done = subprocess.run([sys.executable, "-m", "pytest", "-rA"], cwd=tmp_path, capture_output=True, text=True)
    outcomes = [line.split()[:2] for line in done.stdout.splitlines() if line.startswith(("PASSED", "FAILED"))]
    assert {name.rpartition("_")[2]: outcome for outcome, name in outcomes} == {
        "right": "PASSED",
        "wrong": "FAILED",
        "random": "FAILED",
        "function": "PASSED",
    }, done.stdout
    assert "where: norm.weight" in done.stdout
    assert "draws random numbers" in done.stdout


LIBRARY = """import torch, torch.distributed as dist
def gather_sum(x, group):
    parts = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, x.contiguous(), group=group)
    return {}
"""
CASE = """from harness import collective
@collective("{}.gather_sum", doc="https://example.org/")
def gather_sum(call):
    x = call.input()
    call.returns(call.reduce(x.ranks), x)
"""


@pytest.mark.slow
def test_a_case_file_names_any_importable_function(tmp_path):
    (cases := tmp_path / "cases").mkdir()
    (tmp_path / "mylib").mkdir()
    (tmp_path / "mylib" / "__init__.py").write_text("")
    (tmp_path / "mylib" / "ops.py").write_text(LIBRARY.format("sum(parts[1:], parts[0])"))
    (cases / "_off.py").write_text(LIBRARY.format("sum(parts[2:], parts[0])"))
    for name in ("mylib.ops", "_off", "absent"):
        (cases / f"case{name.replace('.', '_')}.py").write_text(CASE.format(name))
    # With no time at all, each operation still gets a case in which data crosses between ranks.
    flags = ["--cases", cases, "--world-sizes=2", "--budget=0.001"]
    for mode in ("aot_eager", "eager"):
        done = conform("run", *flags, f"--modes={mode}", out=tmp_path / mode, cwd=tmp_path)
        assert {each["op"] for each in done.new.values()} == {"_off.gather_sum"}, done.out + done.err
    assert "pass" in verdicts(done, "mylib.ops.gather_sum")
    assert "the workers cannot import absent.gather_sum" in done.err
    (tmp_path / "far").mkdir()
    (repro := tmp_path / "far" / "repro.py").write_text(
        (done.folder / next(iter(done.new.values()))["repro"]).read_text()
    )
    assert "expected tensor" in run_script(repro).stderr
