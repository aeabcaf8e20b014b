"""Runs one program's text on one rank and records what happened. It judges nothing."""

import functools
import importlib.util
import linecache
import os
import pkgutil
import resource
import sys
import time
import types
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

from harness._backends.base import Backend
from harness._program import prelude, shards
from harness._program.emit import is_imported
from harness._training.rank import compile_chosen
from harness._worker import flight, heap, training, user_values, wire
from harness._worker.counting import TALLY
from harness._worker.dtensor_caches import clear_dtensor_caches
from harness._worker.kernels import KernelBatches
from harness._worker.patching import Patching
from harness._worker.planning import PLANNING, TooManyStrategies
from harness._worker.raised import describe
from harness._worker.user_lines import users_line
from harness._worker.user_probes import PROBES, graph_breaks
from harness._worker.watching import Watcher

_watcher, _batches = Watcher(), KernelBatches()  # one each, as there is one compiler in the process
_MOST_COMPILES = 5  # a request may add three, and Dynamo gives up past eight


def why_not_compiling() -> str:
    """What makes torch.compile hand back eager code, if anything does."""
    from torch._dynamo import config, eval_frame

    if os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        return "TORCHDYNAMO_DISABLE=1"
    if config.disable:
        by_variable = os.environ.get("TORCH_COMPILE_DISABLE") == "1"
        return "TORCH_COMPILE_DISABLE=1" if by_variable else "torch._dynamo.config.disable"
    if eval_frame._stance.backend is not None or eval_frame._stance.stance not in ("default", "fail_on_recompile"):
        return "torch.compiler.set_stance"
    return ""


def why_untraced() -> str:
    """The first thing that Dynamo could not trace, a break that the program asks for aside."""
    reasons = (*counters["unimplemented"], *counters["graph_break"])
    return next((reason for reason in reasons if "graph_break()" not in reason.partition("\n")[0]), "")


class _TooLarge(Exception):
    pass


class Runner:
    def __init__(self, backend: Backend, device: Any, patching: Patching) -> None:
        self._backend, self._patching = backend, patching
        self._device = device
        self._rank = dist.get_rank()
        self._loaded: tuple[wire.Request, dict[str, Any], Any] | None = None
        self._compiles = 0  # of the loaded program
        self._started = 0
        self._users_file = False
        self._unrecorded: str | None = None  # why this group's record cannot be trusted, once that has been tried

    def issued(self) -> tuple[list[Any] | None, str]:
        """The collectives of the current request, or else why they are not known. Some backends keep no record."""
        if self._unrecorded or not self._backend.records_order:
            return None, self._unrecorded or ""
        try:
            return flight.issued(self._device, self._started, users_line if self._users_file else None), ""
        except Exception as error:
            return None, f"the flight recorder cannot be read ({type(error).__name__}: {error})"

    def _try_recorder(self) -> str:
        """Ranks whose records are all empty would seem to agree."""
        self._started = time.time_ns()
        world: Any = dist.group.WORLD
        world.allreduce([torch.ones(3, device=self._device)]).wait()
        issued, problem = self.issued()
        return problem or ("" if issued else "the flight recorder does not show an all-reduce that was made to try it")

    def run(self, request: wire.Request) -> wire.Reply:
        reply = wire.Reply(
            status="setup",
            rounds=[],
            graphs=[],
            replays=0,
            compiles=0,
            breaks=[],
            gave_up="",
            fired={},
            issued=None,
            unrecorded="",
            error=None,
            unfinished_work=False,
            megabytes=0,
        )
        if request["long"] and self._backend.records_order and self._unrecorded is None:
            self._unrecorded = self._try_recorder()
        self._started, self._users_file = time.time_ns(), bool(request["path"])
        (counts := TALLY.counts).clear()
        heap.poison_new_memory(junk := request["fill"] or (heap.POISON if request["long"] else 0))
        pending = _pending_collectives()
        try:
            self._backend.once(lambda: self._patching.switch(request["patch"]))
            if self._patching.problem:
                reply["status"] = "missing"
                raise RuntimeError(self._patching.problem)
            if missing := [name for name in request["requires"] if not _exists(name)]:
                reply["status"] = "missing"
                raise AttributeError(f"this torch has no {missing[0]}")
            scope, program = self._load(request)
            PLANNING.start(not request["path"], repeats=bool(request["compile"]))
            if request["compile"] and (switch := why_not_compiling()):
                reply["status"] = "uncompiled"
                raise RuntimeError(f"{switch} turns compiling off, so this mode did not run")
            for _ in range(request["runs"]):
                for arguments in scope["each_round"](self._rank, self._device):
                    self._backend.materialize()
                    if junk:
                        self._backend.poison_free_memory(self._device, junk)
                    reply["status"], counts["graphs"] = "raised", 0
                    observe = functools.partial(scope["observe"], program, self._rank, self._device)
                    probe = functools.partial(PROBES[request["probe"]], observe, arguments)
                    reply["rounds"].append(self._record(probe, raw=bool(request["training"] or request["probe"])))
                    reply["graphs"].append(counts["graphs"])
                    reply["status"] = "setup"
            reply["status"] = "returned"
        except (Exception, SystemExit, TooManyStrategies) as error:
            reply["error"], self._loaded = describe(error), None
            reply["status"] = "oversized" if isinstance(error, _TooLarge) else reply["status"]
        reply["compiles"], reply["replays"] = counts["compiles"], counts["replays"]
        reply["breaks"] = graph_breaks() if request["path"] and request["compile"] else []
        reply["gave_up"] = why_untraced() if request["compile"] and 0 in reply["graphs"] else ""
        self._compiles += counts["compiles"]
        reply["fired"] = _watcher.fired if request["watches"] and reply["status"] != "missing" else {}
        if request["long"] or request["path"]:
            reply["issued"], reply["unrecorded"] = self.issued()
        reply["unfinished_work"] = _pending_collectives() > pending
        reply["megabytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        return reply

    def _load(self, request: wire.Request) -> tuple[dict[str, Any], Any]:
        """A repeated request keeps its graph, which is how a race gets many cheap tries."""
        if self._loaded and self._loaded[0] | {"fill": request["fill"]} == request:
            return self._loaded[1:]
        if self._loaded and request["reuse"] and self._compiles <= _MOST_COMPILES:
            earlier, scope, program = self._loaded
            if all(earlier[key] == request[key] for key in ("function", "compile", "eager_ranks", "patch")):
                _execute(request, scope)
                self._loaded = request, scope, program
                return scope, program
        self._compiles = 0
        clear_dtensor_caches()
        _watcher.watch(request["watches"])
        _batches.switch(request["long"] and bool(request["watches"]))
        if request["compile"]:
            self._backend.once(torch.compiler.reset)  # Dynamo gives up on a function after a few recompiles
            counters.clear()
        name, path = f"conform_case_{self._rank}", request["path"]
        module = sys.modules[name] = types.ModuleType(name)
        scope = vars(module)
        if not request["path"]:
            scope |= {key: value for key, value in (vars(prelude) | vars(shards)).items() if not key.startswith("__")}
        else:
            # A user's file sees only its own names.
            scope |= {f"_{name}": getattr(user_values, name) for name in user_values.__all__}
            scope["__file__"] = path
            exec(self._backend.give_way(request["text"]), {})
            sys.path[:] = dict.fromkeys([str(Path(path).parent), *sys.path])
        _execute(request, scope)
        if request["training"]:
            return training.adapted(scope, request["training"], request["compile"]), None
        program = scope["program"]
        if request["compile"] and "modules_to_compile" in scope:
            scope["each_round"] = _compiling(scope, scope["each_round"], request["compile"])
        elif request["compile"] and self._rank not in request["eager_ranks"]:
            program = torch.compile(program, **request["compile"])
        self._loaded = request, scope, program
        return scope, program

    def _record(self, observe: Any, *, raw: bool) -> dict[str, wire.Packed | str | bytes]:
        """With `raw`, bytes go to the driver as they are."""

        def consume() -> dict[str, Any]:
            # Copy on the device before synchronising, so that a missing wait shows as stale data.
            observed = observe()
            _check_size(observed.values())
            return {k: v if raw and isinstance(v, bytes) else _snapshot(v) for k, v in observed.items()}

        snapshots = self._backend.launch(consume)
        self._backend.synchronize()
        return {name: wire.pack(*value) if isinstance(value, tuple) else value for name, value in snapshots.items()}


def _compiling(scope: dict[str, Any], each_round: Any, compile_arguments: dict[str, Any]) -> Any:
    def rounds(rank: int, device: Any) -> Iterable[Any]:
        for arguments in each_round(rank, device):
            compile_chosen(scope, arguments, compile_arguments)
            yield arguments

    return rounds


def _pending_collectives() -> int:
    return torch._C._distributed_c10d._get_work_registry_size()


def _execute(request: wire.Request, scope: dict[str, Any]) -> None:
    text, path = request["text"], request["path"] or wire.CASE_FILE
    linecache.cache[path] = len(text), None, text.splitlines(True), path
    exec(compile(text, path, "exec"), scope)


def _exists(dotted: str) -> bool:
    if is_imported(dotted):
        pkgutil.resolve_name(dotted)  # a library that is not there is a mistake, and no limit of this torch
        return True
    root, *attributes = dotted.split(".")
    if not attributes:
        return importlib.util.find_spec(root) is not None
    try:
        functools.reduce(getattr, attributes, getattr(prelude, root))
    except AttributeError:
        return False
    return True


def _check_size(values: Collection[Any]) -> None:
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    size = sum(each.numel() * each.element_size() for each in tensors)
    if (size := size + sum(len(each) for each in values if isinstance(each, bytes))) > wire.MAX_RESULT_BYTES:
        for tensor in tensors:
            getattr(tensor, "wait", int)()  # a collective that failed says more than the size of its output
        raise _TooLarge(f"{size >> 20} MB of results on one rank is past the limit of {wire.MAX_RESULT_BYTES >> 20} MB")


def _snapshot(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    data = value.detach()
    if data.dtype == torch.bool and data.device.type != "xla":
        data = data.view(torch.uint8)  # a copy as bool would turn a stray byte 2 into 1
    return data.clone(memory_format=torch.contiguous_format), str(value.dtype), value.stride()
