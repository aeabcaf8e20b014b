"""Real processes, killed and stopped from outside."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from conftest import Finished, command, conform, stored_run
from harness._cache import prune_compile_caches
from harness._families.collective.case import Call, Case
from harness._run.scratch import Scratch

BRIEF = ["-k", "dist.broadcast[world2]", "--modes", "eager", "--world-sizes", "2"]


def until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


class Running:
    def __init__(self, folder, *flags):
        self.folder = folder
        arguments = ["run", "-k", "dist.barrier", "--modes", "eager", "--world-sizes", "2", "--budget", "20m"]
        self.driver = subprocess.Popen(
            command(*arguments, "--timeout", "3", *flags, "--out", folder), stdout=subprocess.DEVNULL
        )
        self.progress()

    def count(self):
        path = self.folder / "results.jsonl"
        return path.read_bytes().count(b"\n") if path.exists() else 0

    def progress(self):
        before = self.count()
        until(lambda: self.count() > before + 10)

    def generation(self, depth):
        """1 is torchrun, 2 the supervisors and 3 the workers."""
        processes = [psutil.Process(self.driver.pid)]
        for _ in range(depth):
            processes = [child for process in processes for child in process.children()]
        return processes

    def signal(self, depth, number):
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            self.generation(depth)[-1].send_signal(number)


@pytest.fixture
def start(tmp_path):
    started = []
    yield lambda *flags: started.append(Running(tmp_path / "run", *flags)) or started[-1]
    for running in started:
        running.driver.kill()


@pytest.mark.slow
def test_a_run_outlives_its_workers_and_ends_cleanly_on_sigterm(start):
    running = start()
    family = psutil.Process(running.driver.pid).children(recursive=True)
    listening = [c.laddr.ip for p in family if p.is_running() for c in p.net_connections() if c.status == "LISTEN"]
    assert set(listening) <= {"127.0.0.1"}
    for depth, number in [(3, signal.SIGKILL), (3, signal.SIGABRT), (3, signal.SIGSTOP), (1, signal.SIGKILL)]:
        running.signal(depth, number)
        running.progress()
    running.driver.terminate()
    done = Finished(running.driver.wait(120), "", "", running.folder)
    assert (done.code, done.run["status"], done.findings) == (2, "interrupted", {})
    assert any("torchrun was lost" in notice for notice in done.run["notices"])
    assert not done.run["counts"]["unknown"]


def test_a_killed_driver_leaves_no_worker_and_loses_no_result(start, tmp_path):
    flood = "import os, threading, time\ndef flood():\n    while os.write(1, b'x' * 50000): time.sleep(0.01)\n"
    (tmp_path / "flood.py").write_text(flood + "threading.Thread(target=flood, daemon=True).start()\n")
    running = start("--preload", tmp_path / "flood.py")
    family = psutil.Process(running.driver.pid).children(recursive=True)
    running.driver.kill()
    running.driver.wait()
    until(lambda: all(map(gone, family)))
    assert "cut short" in conform("report", running.folder).err
    assert sum(Finished(0, "", "", running.folder).run["counts"].values()) == running.count()


def test_workers_that_die_at_start_end_the_run_with_the_cause(tmp_path):
    (tmp_path / "bad.py").write_text("raise KeyError('no licence')")
    done = conform(
        "run",
        "--preload",
        tmp_path / "bad.py",
        "--modes",
        "eager",
        "--world-sizes",
        "2",
        out=tmp_path / "run",
    )
    assert done.code == 2
    (line,) = done.err.splitlines()
    assert "no licence" in line


@pytest.mark.slow
def test_a_signal_that_lands_in_a_finalizer_still_ends_the_run(tmp_path):
    """Python drops the KeyboardInterrupt there."""
    (tmp_path / "cases").mkdir()
    (tmp_path / "cases" / "signalling.py").write_text("""
import signal
from harness import collective

class Signalling:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

@collective("dist.barrier", doc="")
def barrier(call):
    if call.dtype.is_complex:
        Signalling()
    call.run()
""")
    flags = ["--cases", tmp_path / "cases", "--modes", "eager", "--world-sizes", "2"]
    done = conform("run", *flags, out=tmp_path / "run")
    assert (done.code, done.run["status"]) == (2, "interrupted")


@pytest.mark.slow
def test_ctrl_c_ends_parallel_runs_with_a_report(start):
    running = start("-n", "2")
    family = psutil.Process(running.driver.pid).children(recursive=True)
    running.driver.send_signal(signal.SIGINT)
    done = Finished(running.driver.wait(120), "", "", running.folder)
    assert (done.code, done.run["status"]) == (2, "interrupted")
    assert (running.folder / "report.html").exists()
    until(lambda: all(map(gone, family)))


@pytest.mark.slow
def test_two_runs_at_once_on_loaded_cores_find_no_hang(tmp_path):
    hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    try:
        runs = [subprocess.Popen(command("run", *BRIEF, "--timeout", "5"), cwd=tmp_path) for _ in range(2)]
        assert [run.wait(600) for run in runs] == [0, 0]
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()
    first, second = (Finished(0, "", "", folder).results for folder in (tmp_path / "reports").glob("2*"))
    assert [(r["case"], r["verdict"]) for r in first] == [(r["case"], r["verdict"]) for r in second]


@pytest.mark.slow
def test_a_slow_compile_is_not_a_hang(tmp_path):
    (tmp_path / "slow.py").write_text("""
import time
import torch._dynamo.symbolic_convert as tracer
import torch.distributed as dist

run = tracer.InstructionTranslator.run
tracer.InstructionTranslator.run = lambda self: (time.sleep(4 * dist.get_rank()), run(self))[1]

def inputs(rank, world_size, device):
    return (__import__("torch").ones(2),)

def program(x):
    dist.all_reduce(x)
    return x
""")
    done = conform("check", tmp_path / "slow.py", "--modes", "aot_eager", "--timeout", "1.5", out=tmp_path / "run")
    (result,) = done.results
    assert result["verdict"] == "pass"
    assert result["seconds"] > 4


@pytest.mark.slow
def test_a_hang_is_no_compile_whatever_its_path_and_even_in_an_import(tmp_path):
    (folder := tmp_path / "triton-importlib").mkdir()
    (folder / "stuck_on_import.py").write_text("import time\ntime.sleep(3600)\n")
    (folder / "step.py").write_text("def inputs(*_):\n    return ()\ndef program():\n    import stuck_on_import\n")
    done = conform("check", folder / "step.py", "--modes", "eager", "--timeout", "1", out=tmp_path / "run")
    assert [result["verdict"] for result in done.results] == ["hang"]


@pytest.mark.slow
def test_a_full_disk_is_named_and_what_was_written_survives(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    script = f'mount -t tmpfs -o size=24k none {disk} || exit 99; "$@"; c=$?; cp -r {disk}/run {tmp_path}; exit $c'
    run = command("run", *BRIEF, "--out", disk / "run")
    done = subprocess.run(["unshare", "-rm", "sh", "-c", script, "sh", *run], capture_output=True, text=True)
    if done.returncode == 99 or done.stderr.startswith("unshare"):
        pytest.skip("needs the right to mount a small file system")
    assert done.returncode == 2
    assert "No space left" in done.stderr
    assert "Traceback" not in done.stderr
    assert conform("report", tmp_path / "run").code == 0
    assert Finished(0, "", "", tmp_path / "run").run["counts"]["pass"]


@pytest.mark.slow
def test_a_busy_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        address = f"127.0.0.1:{busy.getsockname()[1]}"
        flags = [*BRIEF, "--nnodes", "2", "--nproc-per-node", "1", "--listen", address]
        done = conform("run", *flags, out=tmp_path / "run", env={"CONFORM_SECRET": "correct horse battery"})
    assert done.code == 2
    assert f"cannot listen on {address}" in done.err


def test_pruning_takes_the_oldest_files_and_spares_those_in_use(tmp_path, monkeypatch):
    monkeypatch.setenv("CONFORM_CACHE", str(tmp_path))
    (folder := tmp_path / "compile" / "build").mkdir(parents=True)
    for name, hours in (("oldest", 3), ("old", 2), ("fresh", 0)):
        (folder / name).write_bytes(bytes(100))
        os.utime(folder / name, (time.time() - 3600 * hours,) * 2)
    prune_compile_caches(cap=260)
    assert {path.name for path in folder.iterdir()} == {"old", "fresh"}
    prune_compile_caches(cap=10)
    assert {path.name for path in folder.iterdir()} == {"fresh"}


def test_only_abandoned_scratch_folders_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("harness._run.scratch._SOCKET_PATH_LIMIT", 1000)
    live, abandoned = Scratch(), tmp_path / "conform-pool-abandoned"
    abandoned.mkdir()
    for path in (live.path, abandoned):
        os.utime(path, (0, 0))
    Scratch().remove()
    assert list(tmp_path.iterdir()) == [live.path]
    live.remove()


@pytest.mark.slow
def test_a_half_written_kernel_in_the_cache_is_no_finding(tmp_path):
    case = Case((Call("funcol.all_reduce", options={"after": "add"}),))
    flags = ["run", "--cases-from", stored_run(tmp_path / "cases", [(case, "inductor")]), "--modes", "inductor"]
    env, cache = {"CONFORM_CACHE": str(tmp_path / "cache")}, tmp_path / "cache" / "compile"
    assert conform(*flags, out=tmp_path / "first", env=env).code == 0
    max(cache.rglob("*.so"), key=os.path.getmtime).write_bytes(b"")
    done = conform(*flags, out=tmp_path / "second", env=env)
    assert (done.code, [result["verdict"] for result in done.results]) == (0, ["pass"])
    assert any("empty compile cache" in notice for notice in done.run["notices"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("blows", "verdict"),
    [("KILL KILL ABRT ABRT", "pass"), ("STOP STOP", "pass"), ("ABRT KILL ABRT ABRT", "crash")],
)
def test_only_a_death_that_keeps_coming_back_is_blamed_on_the_case(blows, verdict, tmp_path):
    (tmp_path / "blows.txt").write_text(blows)
    (tmp_path / "unlucky.py").write_text(f"""
import os, pathlib, signal
import torch, torch.distributed as dist

def inputs(rank, world_size, device):
    return (torch.ones(2),)

def program(x):
    file = pathlib.Path({str(tmp_path / "blows.txt")!r})
    if dist.get_rank() == 1 and (left := file.read_text().split()):
        file.write_text(" ".join(left[1:]))
        os.kill(os.getpid(), getattr(signal, "SIG" + left[0]))
    dist.all_reduce(x)
    return x
""")
    done = conform("check", tmp_path / "unlucky.py", "--modes", "eager", "--timeout", "2", out=tmp_path / "run")
    assert [result["verdict"] for result in done.results] == [verdict]
    assert not (tmp_path / "blows.txt").read_text()
