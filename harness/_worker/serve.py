"""A forked worker: joins groups and runs programs until the driver hangs up."""

import contextlib
import faulthandler
import os
import pprint
import resource
import secrets
import sys
import threading
import time
import traceback
import warnings
from collections import Counter
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from harness._backends.base import Backend
from harness._program import prelude
from harness._worker import flight, wire
from harness._worker.activity import Activity
from harness._worker.counting import TALLY, count_cuda_graph_replays, count_graph_runs
from harness._worker.dtensor_caches import clear_dtensor_caches
from harness._worker.execute import Runner, why_not_compiling
from harness._worker.patching import Patching
from harness._worker.planning import PLANNING
from harness._worker.probe import run_preload
from harness._worker.store import PromptStore
from harness._worker.user_lines import innermost

_BEAT_SECONDS = 0.2


def serve(address: str, secret: bytes, setup: wire.Setup, backend: Backend, rank: int, order: dict[str, Any]) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    warnings.simplefilter("ignore", FutureWarning)
    count_graph_runs()
    count_cuda_graph_replays()
    # The graph caches are off. Should a program turn them on, it still finds nothing from an earlier worker.
    torch.compiler.config.cache_key_tag += secrets.token_hex(8)
    sys.path += setup["folders"]
    exec(backend.preamble, {})
    if setup["preload"]:
        exec(backend.give_way(setup["preload"][0]), {})
        run_preload(*setup["preload"])
    patching = Patching()  # one for the process, whose ranks may be threads

    def serve_rank(own_rank: int) -> None:
        if backend.processes(order["world_size"]) < order["world_size"]:
            TALLY.counts = Counter()
        try:
            driver = wire.connect(address, secret)
            wire.send(driver, "worker", {"rank": own_rank, "generation": order["generation"]})
            _Rank(driver, backend, own_rank, order["world_size"], setup, patching).loop()
        except BaseException:
            traceback.print_exc()  # a replica thread's error would otherwise wait for the other threads
        os._exit(1)

    backend.start_ranks(rank, order["world_size"], serve_rank)


def _shown(stack: traceback.StackSummary) -> str:
    line = innermost(stack)
    return "".join(stack.format()[-12:]) + (f"{wire.USERS_LINE}{line}\n" if line else "")


class _Rank:
    def __init__(
        self, driver: Connection, backend: Backend, rank: int, world_size: int, setup: wire.Setup, patching: Patching
    ) -> None:
        self._driver, self._backend, self._setup, self._patching = driver, backend, setup, patching
        self._device: Any = None
        self._rank, self._world_size = rank, world_size
        self._sending = threading.Lock()
        self._busy = False
        self._runner: Runner | None = None
        self._thread = threading.get_ident()
        self._agent_store: Any = None
        self._closing: threading.Thread | None = None

    def loop(self) -> None:
        threading.Thread(target=self._beat, daemon=True).start()
        while True:
            kind, body = wire.receive(self._driver)
            self._busy = True
            answer: Any
            if kind == "join":
                self._runner = None  # lets go of the old groups
                first, self._device = self._device is None, self._join(body)
                if first:
                    self._prepare()
                self._runner = Runner(self._backend, self._device, self._patching)
                answer = self._identity(self._device)
            elif kind == "check":
                answer = self._backend.group_works(self._device, body)
            else:
                assert self._runner is not None
                answer = self._runner.run(body)
            with self._sending:
                self._busy = False
                wire.send(self._driver, "answer", answer)

    def _prepare(self) -> None:
        self._backend.warm_device(self._device, self._setup["modes"])
        if self._setup["fix"]:  # once there is a group, which tells the fixes whether Gloo gets CUDA tensors
            self._backend.once(self._patching.apply_all_fixes)

    def _join(self, key: str) -> Any:
        if dist.is_initialized():
            self._leave()
            # A new group has Dynamo rebuild its table of torch's functions, which only the first one needs.
            with mock.patch("torch._dynamo.trace_rules.clear_lru_cache"):
                return self._join(key)
        store: Any
        if key.startswith("/"):
            # Other backends use their store from C++ threads, and for more than PromptStore has.
            store = PromptStore(key) if self._backend.name == "gloo" else dist.FileStore(key, -1)
            self._store = store  # torch keeps only its C++ half alive
        else:
            self._agent_store = self._agent_store or dist.TCPStore(
                os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            )
            store = dist.PrefixStore(key, self._agent_store)
        return self._backend.join(self._rank, self._world_size, store)

    def _leave(self) -> None:
        """Freeing a Gloo group is 20 ms of waiting for its threads, so a side thread drops the last reference."""
        groups = list(dist.distributed_c10d._world.pg_map) if self._backend.name == "gloo" else []
        prelude.subgroup.cache_clear()
        prelude.own_part.cache_clear()
        prelude.mesh.cache_clear()
        clear_dtensor_caches()
        dist.destroy_process_group()
        if self._closing:
            self._closing.join()  # groups that cannot close must not pile up
        self._closing = threading.Thread(target=groups.clear, daemon=True)
        self._closing.start()

    def _identity(self, device: Any) -> dict[str, Any]:
        """What this rank really has, not what it was asked for."""
        group: Any = dist.group.WORLD
        if type(group) is dist.ProcessGroup:
            group = group._get_backend(device)
        return {
            "rank": dist.get_rank(),
            "world_size": dist.get_world_size(),
            "device": str(torch.empty(0, device=device).device),
            "backend": str(dist.get_backend()),
            "backend_class": type(group).__name__,
            "torch": str(torch.__version__),
            "fixes": self._patching.fixes,
            "warm_up_error": self._backend.warm_up_error,
            "not_compiling": why_not_compiling(),
        }

    def _beat(self) -> None:
        """Tell the driver when time goes to compiling, and where this rank is when it does not."""
        stuck, activity = 0, Activity(self._thread)
        while True:
            time.sleep(_BEAT_SECONDS)
            if not self._busy:
                stuck = 0
                continue
            compiling = activity.is_compiling() | PLANNING.has_advanced()
            stuck = 0 if compiling else stuck + 1
            note = stack = _shown(activity.stack()) if stuck % 10 == 4 else ""
            with contextlib.suppress(Exception):  # without this thread, every compile would look like a hang
                if stack and self._backend.has_flight_recorder:
                    newest = pprint.pformat(flight.recorded(self._device)[-6:], compact=True, width=120)
                    note += f"Flight recorder, newest last:\n{newest}"
            issued = runner.issued()[0] if stuck % 10 == 2 and (runner := self._runner) else None
            runner = None
            with self._sending:
                if self._busy and issued is not None:
                    wire.send(self._driver, "issued", issued)
                if self._busy and (compiling or note):
                    wire.send(self._driver, "compiling" if compiling else "stack", note)
