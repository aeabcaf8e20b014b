import pytest

from conftest import ROOT, conform

HEAD = "import torch\nimport torch.distributed as dist\n"
INPUTS = "def inputs(rank, world_size, device):\n    return ({},)\n"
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
    "bad_import": "import no_such_module\n" + INPUTS.format("1") + "def program(x):\n    return x\n",
}


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("check")
    for name, source in FILES.items():
        (folder / f"{name}.py").write_text(HEAD + source)
    files = [*folder.glob("*.py"), *(ROOT / "examples").glob("check_*.py")]
    return conform("check", *files, "--modes", "eager,aot_eager", out=folder / "run")


@pytest.mark.parametrize(
    ("name", "eager", "compiled"),
    [
        ("right", "pass", "pass"),
        ("disagrees", "pass", "wrong"),
        ("not_expected", "wrong", "wrong"),
        ("gradient", "pass", "wrong"),
        ("cast", "pass", "accepted"),
    ],
)
def test_verdicts(checked, name, eager, compiled):
    assert {r["mode"]: r["verdict"] for r in checked.results if r["op"] == name} == {
        "eager": eager,
        "aot_eager": compiled,
    }


def test_examples_conform(checked):
    verdicts = [r["verdict"] for r in checked.results if r["op"].startswith("check_")]
    assert len(verdicts) == 6
    assert set(verdicts) <= {"pass", "graph-break"}


def test_unusable_files_are_named_and_get_no_verdict(checked):
    assert "always_raises.py raises in every mode" in checked.err
    assert "No module named 'no_such_module'" in checked.err
    assert "past the limit of 1024 MB" in checked.err
    assert not [r for r in checked.results if r["op"] in ("always_raises", "bad_import", "oversized")]
