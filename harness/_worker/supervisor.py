"""The process that torchrun starts. It loads torch once and forks a fresh worker whenever it is told to.

A fork takes milliseconds where a new torchrun takes many seconds, so the driver can afford to throw
workers away after every hang, crash or one-sided error.
"""

import contextlib
import ctypes
import fcntl
import gc
import os
import signal
import socket
import struct
import sys
import time
import traceback
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, wait
from typing import Any

from harness._backends import make_backend
from harness._cache import compile_caches
from harness._worker import heap, wire

_LOG_BYTES = 16_000
_PR_SET_PDEATHSIG = 1
_SIOCGIFADDR = 0x8915
_LOOPBACK = 1  # its index; it is called lo on Linux and lo0 on macOS
# A cached graph skips the passes under test, and torch's keys miss edits to them and the sizes of groups.
# Built kernels stay cached: their key is the generated source.
_NO_GRAPH_CACHES = {
    f"TORCHINDUCTOR_{cache}_CACHE": "0" for cache in ("FX_GRAPH", "FX_GRAPH_REMOTE", "AUTOGRAD", "AUTOGRAD_REMOTE")
}


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def main(address: str) -> None:
    secret = os.environ.pop(wire.SECRET_VARIABLE, "").encode()
    if not secret:
        sys.exit(f"conform: set {wire.SECRET_VARIABLE} to the driver's secret")
    try:
        driver = wire.connect(address, secret)
    except AuthenticationError:
        sys.exit(f"conform: the driver turned this worker away; {wire.SECRET_VARIABLE} differs from its own")
    rank = int(os.environ["RANK"])
    wire.send(driver, "supervisor", {"rank": rank})
    setup: wire.Setup = wire.receive(driver)[1]
    interface = socket.if_indextoname(_LOOPBACK) if address.startswith("/") else _interface_towards(driver)
    defaults = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface} if interface else {}
    for name, value in {**defaults, **setup["environment"]}.items():
        os.environ.setdefault(name, value)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(compile_caches() / setup["cache"])
    os.environ.update(_NO_GRAPH_CACHES)
    backend = make_backend(setup["device"], setup["backend"])
    backend.warm(setup["modes"])
    from harness._worker.serve import serve  # it loads torch, which must see the variables above

    gc.freeze()  # else each worker's first collection copies every page
    heap.keep_freed_memory()
    wire.send(driver, "ready")

    def work(order: dict[str, Any]) -> None:
        driver.close()
        serve(address, secret, setup, backend.at(order["world_size"]), rank, order)

    child = _Child()
    with contextlib.suppress(EOFError, OSError):
        while True:
            if driver not in wait([driver, *([child.output] if child.output is not None else [])]):
                child.drain()
                if child.output is None:
                    wire.send(driver, "exited")
                continue
            kind, order = wire.receive(driver)
            if kind == "spawn":
                child.stop()
                child = _Child()
                child.start(work, order)
            elif kind == "stop":
                wire.send(driver, "stopped", child.stop(grace=order))
            else:
                wire.send(driver, "log", child.take_log())
    child.stop()
    os._exit(0)


class _Child:
    """A forked worker. Only the end of its output is kept, so a flood costs nothing."""

    def __init__(self) -> None:
        self.pid = 0
        self.output: int | None = None
        self._log = b""

    def start(self, work: Any, order: dict[str, Any]) -> None:
        self.output, writer = os.pipe()
        self.pid = os.fork()
        if self.pid:
            os.close(writer)
            os.set_blocking(self.output, False)
            return
        try:
            die_with_parent()
            os.dup2(writer, 1)
            os.dup2(writer, 2)
            work(order)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def drain(self) -> None:
        if self.output is None:
            return
        with contextlib.suppress(BlockingIOError):
            chunk = os.read(self.output, 1 << 20)
            self._log = (self._log + chunk)[-_LOG_BYTES:]
            if not chunk:
                os.close(self.output)
                self.output = None

    def take_log(self) -> str:
        self.drain()
        log, self._log = self._log, b""
        return log.decode(errors="replace")

    def stop(self, grace: float = 0) -> tuple[int | None, str]:
        """Its exit code and its last output. The code is negative for a signal that ended or stopped it,
        and None if it was still running."""
        code = None
        deadline = time.monotonic() + grace
        while self.pid:
            pid, status = os.waitpid(self.pid, os.WNOHANG | os.WUNTRACED)
            if pid and os.WIFSTOPPED(status):
                code, deadline = -signal.SIGSTOP, 0
            elif pid:
                code, self.pid = os.waitstatus_to_exitcode(status), 0
            elif time.monotonic() >= deadline:
                os.kill(self.pid, signal.SIGKILL)
                os.waitpid(self.pid, 0)
                self.pid = 0
            else:
                time.sleep(0.005)
        log = self.take_log()
        if self.output is not None:
            os.close(self.output)
            self.output = None
        return code, log


def _interface_towards(driver: Connection) -> str:
    """Gloo would pick an interface by host name, which often resolves to loopback."""
    with socket.fromfd(driver.fileno(), socket.AF_INET, socket.SOCK_STREAM) as link:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(link, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == link.getsockname()[0]:
                    return name
    return ""
