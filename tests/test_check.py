import pytest

from conftest import ROOT, conform, run_script

HEAD = "import torch\nimport torch.distributed as dist\n"
INPUTS = "def inputs(rank, world_size, device):\n    return ({},)\n"
COMPILED = "torch.compiler.is_compiling()"
OBJECT = (
    "class Box:\n    def __init__(self, x):\n        self.x = x\n    def __repr__(self):\n        return 'a box'\n"
    + INPUTS.format("torch.ones(2)")
)
DTENSOR = "import torch.distributed.tensor as dt\n" + INPUTS.format(
    "dt.ones(2, device_mesh=dt.init_device_mesh('cpu', (world_size,)), requires_grad=True)"
)
FILES = {
    "right": INPUTS.format("torch.ones(2)") + "def program(x):\n    dist.all_reduce(x)\n    return {'sum': [x]}\n",
    "disagrees": INPUTS.format("torch.ones(2)") + "def program(x):\n    return x + torch.compiler.is_compiling()\n",
    "not_expected": INPUTS.format("torch.ones(2)")
    + "def program(x):\n    return x + 1\ndef expected(*_):\n    return torch.ones(2)\n",
    "gradient": INPUTS.format("torch.ones(2, requires_grad=True)")
    + "def program(x):\n    return x + x.detach() if torch.compiler.is_compiling() else x + x\n",
    "cast": INPUTS.format("torch.zeros(4).long(), torch.ones(2)")
    + "def program(out, x):\n    dist.all_gather_into_tensor(out, x)\n    return out\n",
    "always_raises": INPUTS.format("torch.ones(2)") + "def program(x):\n    return x.view(3)\n",
    "oversized": INPUTS.format("torch.ones(1)") + "def program(x):\n    return x.expand(1 << 30)\n",
    "argument": INPUTS.format("torch.ones(2)") + f"def program(x):\n    x.add_({COMPILED})\n",
    "buffer": INPUTS.format("torch.nn.BatchNorm1d(2)")
    + f"def program(m):\n    m.running_var.add_({COMPILED})\n    return []\n",
    "unwritten": INPUTS.format("torch.empty(64)") + "def program(x):\n    x[0] = 1\n",
    "nothing": INPUTS.format("1") + "def program(x):\n    return []\n",
    "opaque": INPUTS.format("torch.ones(2)") + "def program(x):\n    return x + 1, object()\n",
    "object": OBJECT + f"def program(x):\n    return Box(x + {COMPILED})\n",
    "right_object": OBJECT + f"def program(x):\n    return Box(x + 1), 0.1 + 1e-9 * {COMPILED}, (x + 1).numpy()\n",
    "placement": DTENSOR
    + f"def program(x):\n    place = dt.Partial() if {COMPILED} else dt.Replicate()\n"
    + "    return dt.DTensor.from_local(2 * x.to_local(), x.device_mesh, [place], run_check=False)\n",
    "dtensor_gradient": DTENSOR + f"def program(x):\n    return x + x.detach() if {COMPILED} else x + x\n",
    "fsdp_gradient": (ROOT / "examples" / "check_fsdp2.py").read_text()
    + "right = program\ndef program(*a):\n    loss = right(*a)\n"
    + f"    return 2 * loss - loss.detach() if {COMPILED} else loss\n",
    "eager_is_wrong": INPUTS.format("torch.ones(2, requires_grad=True)")
    + f"def program(x):\n    return x * (2 if {COMPILED} else 3)\n"
    + "def expected(*_):\n    return torch.full((2,), 2.0)\n",
    "switched_off": "torch._dynamo.config.disable = True\n"
    + INPUTS.format("torch.ones(2)")
    + "def program(x):\n    return x + 1\n",
    "my step": INPUTS.format("torch.ones(2)") + f"def program(x):\n    return x + {COMPILED}\n",
    "my_step": INPUTS.format("torch.ones(2)") + f"def program(x):\n    return x - 2 * {COMPILED}\n",
    "bad_import": "import no_such_module\n" + INPUTS.format("1") + "def program(x):\n    return x\n",
}


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("check")
    for name, source in FILES.items():
        (folder / f"{name}.py").write_text(HEAD + source)
    files = [*folder.glob("*.py"), *(ROOT / "examples").glob("check_*.py")]
    return conform("check", *files, "--modes", "eager,aot_eager", "--strict", out=folder / "run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "eager", "compiled"),
    [
        ("right", "pass", "pass"),
        ("disagrees", "pass", "wrong"),
        ("not_expected", "wrong", "wrong"),
        ("gradient", "pass", "wrong"),
        ("cast", "pass", "accepted"),
        ("argument", "pass", "wrong"),
        ("buffer", "pass", "wrong"),
        ("unwritten", "pass", "pass"),
        ("object", "pass", "wrong"),
        ("right_object", "pass", "pass"),
        ("placement", "pass", "wrong"),
        ("dtensor_gradient", "pass", "wrong"),
        ("fsdp_gradient", "pass", "wrong"),
        ("eager_is_wrong", "wrong", "pass"),
        ("switched_off", "pass", "unknown"),
    ],
)
def test_verdicts(checked, name, eager, compiled):
    assert {r["mode"]: r["verdict"] for r in checked.results if r["op"] == name} == {
        "eager": eager,
        "aot_eager": compiled,
    }


@pytest.mark.slow
def test_examples_conform(checked):
    verdicts = [r["verdict"] for r in checked.results if r["op"].startswith("check_")]
    assert len(verdicts) == 6
    assert set(verdicts) <= {"pass", "graph-break"}


@pytest.mark.slow
def test_unusable_files_are_named_and_get_no_verdict(checked):
    assert "always_raises.py raises in every mode" in checked.err
    assert "No module named 'no_such_module'" in checked.err
    assert "past the limit of 1024 MB" in checked.err
    assert "nothing.py: it returns nothing" in checked.err
    assert "opaque.py: its result[1] has the type object" in checked.err
    unusable = ("always_raises", "bad_import", "oversized", "nothing", "opaque")
    assert not [r for r in checked.results if r["op"] in unusable]


@pytest.mark.slow
def test_files_with_like_names_each_get_a_finding(checked):
    assert {"my step", "my_step"} <= {finding["op"] for finding in checked.new.values()}


@pytest.mark.parametrize(
    ("name", "fault", "mended"),
    [("eager_is_wrong", "else 3", "else 2"), ("fsdp_gradient", "2 * loss - loss.detach()", "loss")],
)
@pytest.mark.slow
def test_a_repro_passes_once_the_fault_is_gone(checked, name, fault, mended, tmp_path):
    (finding,) = [finding for finding in checked.new.values() if finding["op"] == name]
    script, repro = (checked.folder / finding["repro"]).read_text(), tmp_path / "repro.py"
    repro.write_text(script)
    assert "expected tensor" in run_script(repro).stderr
    repro.write_text(script.replace(fault, mended))
    done = run_script(repro)
    assert done.returncode == 0, done.stderr
