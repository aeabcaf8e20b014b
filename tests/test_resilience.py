"""Real processes, killed and stopped from outside."""

import contextlib
import signal
import subprocess
import time

import psutil
import pytest

from conftest import Finished, command, conform


def until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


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

    def gone(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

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
