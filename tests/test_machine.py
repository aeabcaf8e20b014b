"""Faults of the machine are named as such, and `conform doctor --deep` finds what differs from our assumptions."""

import re
import shutil
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

from conftest import UNDER_TEST, XLA_PYTHON, command, conform, engine_for
from harness._backends import make_backend
from harness._backends.base import Unusable
from harness._backends.gloo import Cpu
from harness._backends.xla import _require_one_device_per_process
from harness._families.collective.case import Call, Case

SMALL = ["-k", "dist.barrier", "--world-sizes", "2"]
needs_xla = pytest.mark.skipif(not XLA_PYTHON, reason="needs torch-xla; `make test-slow` sets it up")


def preload(tmp_path, text):
    (tmp_path / "preload.py").write_text(text)
    return ["--preload", tmp_path / "preload.py"]


def test_an_old_driver_is_named_in_torchs_words(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn("The driver is\ntoo old", stacklevel=1))
    with pytest.raises(Unusable, match=r'warns "The driver is too old".*update the driver'):
        make_backend("cuda", None).inspect()


@pytest.mark.slow
def test_missing_headers_stop_the_run_before_any_case(tmp_path):
    compiler = tmp_path / "g++"
    compiler.write_text(
        '#!/bin/sh\ncase "$*" in *.main.cpp*) echo "main.cpp:1:10: fatal error: Python.h: No such file"; exit 1; esac\n'
        f'exec {shutil.which("g++")} "$@"\n'
    )
    compiler.chmod(0o755)
    env = {"CXX": str(compiler), "CONFORM_CACHE": str(tmp_path / "cache")}
    done = conform("run", *SMALL, out=tmp_path / "run", env=env)
    assert (done.code, done.results, done.findings) == (2, [], {})
    assert "Python.h: No such file); install Python's headers" in done.err


@pytest.mark.parametrize(("generation", "hosts", "words"), [(3, 1, "TPU v3"), (7, 1, "TPU v7"), (5, 4, "pod of 4")])
def test_a_tpu_that_we_cannot_drive_is_refused(generation, hosts, words):
    _require_one_device_per_process(SimpleNamespace(version=lambda: 4, num_tpu_workers=lambda: 1))
    with pytest.raises(Unusable, match=words):
        _require_one_device_per_process(SimpleNamespace(version=lambda: generation, num_tpu_workers=lambda: hosts))


@pytest.mark.parametrize(
    "call",
    [
        Call("funcol.permute_tensor"),
        Call("funcol.all_reduce", options={"group_as": "mesh"}),
        Call("dist.batch_isend_irecv"),
    ],
)
def test_a_tpu_is_not_given_what_xla_cannot_run(call, family):
    tpu = make_backend("tpu", None)
    assert [
        bool(tpu.cannot_run(*family.subject(Case((each,))).traits)) for each in (Call("funcol.all_reduce"), call)
    ] == [False, True]


@pytest.mark.slow
def test_where_a_chip_has_one_owner_two_pools_take_turns_and_no_world_is_partial(tmp_path, family, monkeypatch):
    monkeypatch.setattr(Cpu, "whole_world", True)
    subject, lone = (family.subject(Case((Call("dist.all_reduce"),), size)) for size in (2, 1))
    with engine_for(tmp_path, modes=["eager"]) as engine:
        both = engine.executor, engine._spare.start(engine.plan, "a control")
        for turn in (0, 1, 0):
            assert both[turn].trial(subject, "eager").verdict == "pass"
            assert [each.pool.world_size for each in both] == [2 * (at == turn) for at in (0, 1)]
        assert engine.executor.trial(lone, "eager").verdict == "unsupported"


@pytest.mark.slow
def test_a_group_may_order_its_ranks_otherwise_than_torchrun(tmp_path):
    text = (
        "import torch.distributed as dist\ninit = dist.init_process_group\n"
        "dist.init_process_group = lambda *a, rank, **k: init(*a, rank=(rank + 1) % k['world_size'], **k)\n"
    )
    flags = ["-k", "dist.all_gather[world3]", "--modes", "eager", *preload(tmp_path, text)]
    done = conform("run", *flags, out=tmp_path / "run")
    assert (done.code, done.run["counts"]["pass"] > 50) == (0, True), done.out + done.err


@pytest.mark.slow
def test_loopback_may_have_another_name(tmp_path):
    if not shutil.which("ip") or subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make network namespaces")
    inside = ["unshare", "-n", "sh", "-c", 'ip link set lo name lo0 && ip link set lo0 up && exec "$@"', "sh"]
    run = command("run", *SMALL, "--modes", "eager", "--out", tmp_path / "run")
    done = subprocess.run([*inside, *run], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_a_quick_run_past_its_limit_is_not_green(tmp_path):
    script = (
        "import sys; from harness import _settings as s; from harness._cli.main import main\n"
        "s.PROFILES['quick'] = s.Profile((2,), 0, None, limit=0.6); sys.exit(main())"
    )
    flags = ["run", *SMALL, "--modes", "eager", "--out", tmp_path / "run"]
    done = subprocess.run([sys.executable, "-c", script, *flags], capture_output=True, text=True)
    assert (done.returncode, "cases were left out" in done.stderr) == (2, True), done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("xla", marks=[pytest.mark.xla, needs_xla])])
def test_the_doctor_passes(device, family, tmp_path):
    python = XLA_PYTHON if device == "xla" else UNDER_TEST
    done = conform("doctor", "--deep", "--device", device, "--python", python, out=tmp_path / "run", unhurried=True)
    assert done.code == 0, done.out + done.err
    assert "ok      the workers recover from a hang" in done.out
    wanted = {(op, mode) for op in family.catalog for mode in done.run["settings"]["modes"]}
    assert {(result["op"], result["mode"]) for result in done.results} == wanted


@pytest.mark.slow
def test_the_doctor_finds_a_table_that_is_out_of_date(tmp_path):
    text = (
        "import torch, torch.distributed as dist\nbroadcast = dist.broadcast\n"
        "dist.broadcast = lambda x, *a, **k: broadcast(x.view(torch.half) if x.dtype == torch.int16 else x, *a, **k)\n"
    )
    script = "from harness._cli.run import run, Options; import sys; sys.exit(run(Options(**eval(sys.argv[1]))))"
    options = {"doctor": True, "modes": ["eager"], "preload": str(preload(tmp_path, text)[1]), "out": f"{tmp_path}/run"}
    done = subprocess.run([sys.executable, "-c", script, repr(options)], capture_output=True, text=True)
    assert done.returncode == 2
    assert re.search(r"differs the table says that Gloo has no int16, but \w+\.broadcast took such a call", done.stdout)


def test_flags_of_a_deep_examination_need_it():
    done = conform("doctor", "--backend", "gloo")
    assert (done.code, "add --deep" in done.err) == (2, True)


@pytest.mark.xla
@pytest.mark.slow
@needs_xla
def test_xla_checks_inputs_that_differ_by_rank(tmp_path):
    (tmp_path / "stacked.py").write_text(
        "import torch, torch.distributed as dist\n"
        "def inputs(rank, size, device):\n"
        "    return torch.zeros(size, 3, device=device), torch.ones(3, device=device) * (rank + 2)\n"
        "def program(out, x):\n    dist.all_gather_into_tensor(out, x)\n"
    )
    flags = ["--device", "xla", "--python", XLA_PYTHON, "--world-sizes", "4"]
    done = conform("check", tmp_path / "stacked.py", *flags, out=tmp_path / "run")
    assert {result["mode"]: result["verdict"] for result in done.results} == {"eager": "pass", "openxla": "error"}


@pytest.mark.xla
@pytest.mark.slow
@needs_xla
def test_a_check_with_a_mode_that_could_not_run_is_not_green(tmp_path):
    (tmp_path / "uneven.py").write_text(
        "import torch, torch.distributed as dist\n"
        "def inputs(rank, size, device):\n    return torch.ones(3, device=device)\n"
        "def program(x):\n"
        "    if not torch.compiler.is_compiling() and dist.get_rank():\n        x = x.abs()\n"
        "    dist.all_reduce(x)\n    return x\n"
        "def expected(rank, size):\n    return torch.full((3,), 2.0)\n"
    )
    done = conform("check", tmp_path / "uneven.py", "--device", "xla", "--python", XLA_PYTHON, out=tmp_path / "run")
    assert (done.code, done.new) == (2, {}), done.out + done.err
    assert "XLA on CPU cannot run this program" in done.err
