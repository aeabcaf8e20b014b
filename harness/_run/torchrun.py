"""One torchrun, and the supervisors that it starts on this node and that join from others."""

import contextlib
import hashlib
import os
import queue
import secrets
import shlex
import subprocess
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from harness._backends.base import Backend
from harness._errors import ConformError
from harness._run.builds import BOOT
from harness._run.channel import Channel
from harness._run.probe import worker_environment
from harness._run.scratch import Scratch
from harness._settings import Plan
from harness._worker import wire

START_SECONDS = 600
_LONG_RECORD = 100_000  # collectives that the flight recorder keeps of a user's file, so that none is dropped


class Lost(Exception):
    """A supervisor is gone, which no case can cause."""


class Torchrun:
    def __init__(
        self, plan: Plan, backend: Backend, ranks: int, slot: int, say: Callable[[str], None], cache_salt: str
    ) -> None:
        self._plan = plan
        self._nodes = plan.options.nnodes
        self._processes = backend.processes(ranks)
        self.supervisors: dict[int, Connection] = {}
        self._unfinished_warm_up = True
        self._greeter: threading.Thread | None = None
        self._scratch = Scratch()
        self.private = self._scratch.path
        secret = os.environ[wire.SECRET_VARIABLE] if self._nodes > 1 else secrets.token_hex(32)
        try:
            self.channel = Channel(plan.options.listen or str(self.private / "control"), secret.encode())
        except ConformError:
            self._scratch.remove()
            raise
        variables = worker_environment(plan.python, plan.device, control=plan.is_control)
        variables[wire.SECRET_VARIABLE] = secret
        own = backend.environment(slot, plan.jobs, plan.environment["devices"])
        own |= {name: str(_LONG_RECORD) for name in own if name.endswith("_BUFFER_SIZE") and plan.options.files}
        build = "\n".join(plan.environment[key] for key in ("torch", "torch_commit", "torch_path", "torch_files"))
        self._setup = wire.Setup(
            device=plan.device,
            backend=plan.backend,
            modes=plan.modes,
            fix=plan.options.fix,
            preload=plan.preload,
            folders=plan.folders,
            cache=hashlib.sha256((build + cache_salt).encode()).hexdigest()[:16],
            # A pool of compile processes would not survive a fork. The generated code is the same.
            environment={**own, "TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"},
        )
        if self._nodes == 1:
            variables["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        else:
            command = shlex.join([plan.python, "-m", "torch.distributed.run", *self._arguments("NODE")])
            say(
                f"On each other node with {wire.SECRET_VARIABLE} set and NODE from 1 to {self._nodes - 1}:\n  {command}"
            )
        with (self.private / "torchrun.log").open("wb") as log:
            self.process = subprocess.Popen(
                [plan.python, str(BOOT), "torchrun", *self._arguments("0")],
                env=variables | own,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=None if plan.options.files or plan.preload else self.private,
                start_new_session=True,  # Ctrl-C is for the driver, which then ends the workers
            )

    def _arguments(self, node: str) -> list[str]:
        if self._nodes == 1:
            # A file store: torchrun's TCP store would listen on every interface.
            meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
            meeting += [f"--rdzv-endpoint={self.private / 'rendezvous'}", f"--log-dir={self.private}"]
        else:
            host, _, port = self.channel.address.rpartition(":")
            meeting = [f"--node-rank={node}", f"--master-addr={host}", f"--master-port={int(port) + 1}"]
        shape = [f"--nnodes={self._nodes}", f"--nproc-per-node={self._processes // self._nodes}", "--max-restarts=0"]
        return [*shape, *meeting, str(BOOT), "serve", self.channel.address]

    def greet_in_background(self) -> None:
        def greet() -> None:
            with contextlib.suppress(Lost, ConformError, OSError):  # `wait_until_ready` meets it again
                self._greet()

        self._greeter = threading.Thread(target=greet, daemon=True)
        self._greeter.start()

    def _greet(self) -> None:
        """Let every supervisor start loading torch."""
        patience = float(os.environ.get("CONFORM_JOIN_TIMEOUT", START_SECONDS))
        deadline = time.monotonic() + patience
        while len(self.supervisors) < self._processes:
            if self.process.poll() is not None:
                raise Lost(self.last_words())
            if time.monotonic() > deadline:
                refused = self.channel.turned_away
                raise ConformError(
                    f"only {len(self.supervisors)} of {self._processes} workers joined within {patience:.0f} s"
                    + (f", and {refused} with a wrong secret were turned away" if refused else "")
                    + "; check that every node ran the printed command and can reach this one"
                )
            with contextlib.suppress(queue.Empty):
                _, hello, connection = self.channel.arrivals.get(timeout=0.1)
                self.supervisors[hello["rank"]] = connection
                self.tell(hello["rank"], "setup", self._setup)

    def wait_until_ready(self) -> None:
        if self._greeter:
            self._greeter.join()
        self._greet()
        if self._unfinished_warm_up:
            for rank in self.supervisors:
                self.hear(rank, "ready", START_SECONDS)
            self._unfinished_warm_up = False

    def tell(self, rank: int, kind: str, body: Any = None) -> None:
        try:
            wire.send(self.supervisors[rank], kind, body)
        except OSError as error:
            raise Lost(self.last_words()) from error

    def hear(self, rank: int, wanted: str, seconds: float = 60) -> Any:
        """The next message of this kind. Notices that a worker exited are passed over."""
        try:
            while self.supervisors[rank].poll(seconds):
                kind, body = wire.receive(self.supervisors[rank])
                if kind == wanted:
                    return body
        except (EOFError, OSError) as error:
            raise Lost(self.last_words()) from error
        raise Lost(f"the supervisor of rank {rank} does not answer")

    def last_words(self) -> str:
        lines = (self.private / "torchrun.log").read_text(errors="replace").splitlines()
        errors = [line for line in lines if "Error" in line.partition(": ")[0] and "ChildFailed" not in line]
        return (errors or ["torchrun ended"])[0].strip()

    def close(self) -> None:
        if self._greeter and self._greeter.is_alive():
            self.process.kill()
            self._greeter.join()
        for connection in self.supervisors.values():
            connection.close()
        self.channel.close()
        if self._nodes > 1 and self.supervisors:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(5)  # the other nodes leave through this node's store
        self.process.kill()  # supervisors and workers die with their parents
        self.process.wait()
        self._scratch.remove()
