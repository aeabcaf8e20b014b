import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch

from conftest import PLANTED, XLA_PYTHON, Finished, command, conform, run_script
from harness._backends import make_backend
from harness._backends.base import Unusable
from harness._run.probe import relevant_variables, worker_environment

STACKED = "dist.all_gather_into_tensor-compiled-error-form_stack"
GATHER = ["-k", "dist.all_gather_into_tensor"]


@pytest.mark.slow
def test_a_vendors_python_backend(tmp_path):
    flags = [
        "--backend",
        "store",
        "--preload",
        PLANTED / "python_group.py",
        "--modes",
        "eager",
        "--world-sizes",
        "2",
    ]
    done = conform("run", *flags, "-k", "dist.all_reduce[world2]", out=tmp_path / "run")
    assert done.run["environment"]["backend_class"] == "StoreGroup"
    assert done.run["counts"]["pass"] > 80
    assert done.run["counts"]["unsupported"] > 0
    assert not [finding for finding in done.new.values() if finding["verdict"] != "error"]


def test_workers_that_are_not_what_was_asked_stop_the_run(tmp_path):
    (tmp_path / "lie.py").write_text("import torch.distributed as dist\ndist.get_world_size = lambda *_: 1\n")
    done = conform(
        "run",
        "--preload",
        tmp_path / "lie.py",
        "--modes",
        "eager",
        "--world-sizes",
        "2",
        out=tmp_path / "run",
    )
    assert (done.code, done.run["status"], done.results) == (2, "failed", [])
    assert "world_size 1, not 2" in done.err


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_cuda_never_falls_back(tmp_path):
    done = conform("run", "--device", "cuda", out=tmp_path / "run")
    assert done.code == 2
    assert re.search("CPU build|no CUDA GPU", done.err)


def test_gpus_are_all_used_and_never_shared(monkeypatch):
    nccl = make_backend("cuda", None)
    assert nccl.world_sizes((2, 3), None, 8) == [2, 3, 8]
    assert nccl.world_sizes((2, 3), None, 1) == [1]
    assert make_backend("cuda", "gloo").world_sizes((2, 3), None, 1) == [1, 2, 3]
    with pytest.raises(Unusable):
        nccl.world_sizes((2, 3), [2], 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert [nccl.environment(slot, 2, 4)["CUDA_VISIBLE_DEVICES"] for slot in range(2)] == ["4,5", "6,7"]


def test_reports_keep_no_secret(monkeypatch):
    for name in ("NCCL_DEBUG", "TORCH_API_TOKEN", "CONFORM_SECRET"):
        monkeypatch.setenv(name, "value")
    assert [name for name, value in relevant_variables().items() if value == "value"] == ["NCCL_DEBUG"]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU and a CUDA build of torch")
def test_nccl_on_real_gpus(tmp_path):
    done = conform("run", "--device", "cuda", *GATHER, out=tmp_path / "run")
    assert done.code == 0, done.out + done.err
    assert len({worker["device"] for worker in done.run["environment"]["workers"]}) == torch.cuda.device_count()


@pytest.mark.xla
@pytest.mark.slow
@pytest.mark.skipif(not XLA_PYTHON, reason="needs torch-xla; `make test-slow` sets it up")
def test_xla_replicas_show_the_founding_bug_and_its_fix(tmp_path):
    flags = ["--device", "xla", "--python", XLA_PYTHON]
    stock = conform("run", *flags, "--world-sizes", "4", "-k", "form_stack", out=tmp_path / "stock")
    assert "XLA on CPU" in stock.out
    assert "expand a dimension" in stock.findings[STACKED]["message"]
    failed = run_script(
        stock.folder / stock.findings[STACKED]["repro"], XLA_PYTHON, worker_environment(XLA_PYTHON, "xla")
    )
    assert failed.returncode != 0
    assert "expand a dimension" in failed.stderr
    fixed = conform("replay", stock.folder, STACKED, *flags, "--fix", out=tmp_path / "fixed")
    assert {r["mode"]: r["verdict"] for r in fixed.results} == {"eager": "pass", "openxla": "pass"}


@pytest.fixture
def namespaces():
    names = [f"conform{os.getpid()}{side}" for side in "ab"]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("needs the right to make network namespaces")
    try:
        steps = [
            f"netns add {names[1]}",
            f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}",
        ]
        for host, name in enumerate(names, 1):
            steps += [
                f"-n {name} {step}"
                for step in (f"addr add 10.77.0.{host}/24 dev wire", "link set wire up", "link set lo up")
            ]
        for step in steps:
            subprocess.run(["ip", *step.split()], check=True)
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "del", name])


def start_driver(inside, folder, env):
    flags = [
        "--nnodes",
        "2",
        "--nproc-per-node",
        "2",
        "--listen",
        "10.77.0.1:29400",
        "--strict",
        "--modes",
        "eager",
        *GATHER,
    ]
    driver = subprocess.Popen(
        [*inside, *command("run", *flags, "--out", folder)], env=env, text=True, stdout=-1, stderr=-1
    )
    printed = next(line for line in driver.stdout if "torch.distributed.run" in line)
    return driver, shlex.split(printed.replace("=NODE", "=1"))


@pytest.mark.slow
def test_two_nodes_find_what_four_local_ranks_find(namespaces, tmp_path):
    env = {**os.environ, "CONFORM_SECRET": "correct horse battery"}
    driver, join = start_driver(namespaces[0], tmp_path / "nodes", env)
    try:
        stranger = [*namespaces[1], sys.executable, *join[-3:]]
        refused = subprocess.run(stranger, env={**env, "CONFORM_SECRET": "wrong"}, capture_output=True, text=True)
        assert "turned this worker away" in refused.stderr
        subprocess.run([*namespaces[1], *join], env=env, capture_output=True, timeout=600)
        nodes = Finished(driver.wait(60), "", "", tmp_path / "nodes")
    finally:
        driver.kill()
    local = conform("run", "--strict", "--modes", "eager", "--world-sizes", "4", *GATHER, out=tmp_path / "local")
    assert nodes.new.keys() == local.new.keys() != set()
    assert len(nodes.run["environment"]["workers"]) == 4
    assert not [path for path in nodes.folder.rglob("*.*") if "correct horse" in path.read_text()]


@pytest.mark.slow
def test_a_node_that_never_joins(namespaces, tmp_path):
    env = {**os.environ, "CONFORM_SECRET": "correct horse battery", "CONFORM_JOIN_TIMEOUT": "5"}
    driver, _ = start_driver(namespaces[0], tmp_path / "run", env)
    assert "workers joined within 5 s" in driver.communicate(timeout=120)[1]
    assert driver.returncode == 2
