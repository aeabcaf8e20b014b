"""torch-xla: a process for each TPU chip, or replicas as threads on XLA's CPU runtime."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata, util
from typing import Any, TypeVar

from harness._backends.base import Backend, Capability, Unusable, warm_compiler
from harness._backends.gloo import ANY_BACKEND

T = TypeVar("T")

_XLA = "https://github.com/pytorch/xla/blob/master/torch_xla/"
_GROUP = _XLA + "distributed/xla_backend.py"
_KERNELS = _XLA + "csrc/cross_replica_reduces.cpp"
_MESH = "https://github.com/pytorch/pytorch/blob/main/torch/distributed/device_mesh.py"
_X64_REPORT = "https://github.com/pytorch/xla/issues/1952"
_NOT_REWRITTEN = r"rewriting computation to not contain X(64|128) element types"
_NARROWING = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16", "XLA_USE_32BIT_LONG")
_NO_STORE = {"TORCH_DIST_INIT_BARRIER": "0", "XLA_USE_DUMMY_STORE": "1"}  # so the rendezvous opens no port

XLA = (
    *ANY_BACKEND,
    Capability(("*layout=*",), "XLA tensors have no strides", None, _XLA + "csrc/tensor_impl.cpp"),
    Capability(("group=*",), "XLA's functional kernels ignore subgroups", None, _KERNELS),
    Capability(("values=wide",), "XLA flushes subnormals, and TPUs emulate 64-bit values", None, _X64_REPORT),
    Capability(("second_dtype=wider",), "TPUs emulate 64-bit values", None, _X64_REPORT),
    Capability(("invalid=*",), "XLA promises no check of an output's dtype or size", None, _GROUP),
    Capability(("read=metadata",), "XLA tensors have no strides", None, _XLA + "csrc/tensor_impl.cpp"),
    Capability(
        ("reduce=avg|reduce=bxor",), "XLA has no AVG or BXOR", r"reduce op|AllReduce ?[Tt]ype: (avg|bxor)", _GROUP
    ),
    Capability(("splits=uneven|sizes=uneven|op=funcol.permute_tensor",), "XLA has no uneven collectives", None, _GROUP),
    Capability(("group_as=mesh*",), "a DeviceMesh makes no process groups on XLA", None, _MESH),
    Capability(
        ("splits=even",), "XLA's eager all-to-all takes no split sizes", r"non-empty output_split_sizes", _GROUP
    ),
    Capability((), "XLA does not implement this", r"NotImplementedError|No backend type associated", _GROUP),
)
TPU = (
    Capability(
        ("result=odd_unused|op=dist.batch_isend_irecv",),
        "XLA hangs unless every replica launches the same collectives",
        None,
        _XLA + "core/xla_model.py",
    ),
    Capability(("dtype=int64",), "a TPU emulates int64, and not in every collective", _NOT_REWRITTEN, _X64_REPORT),
    Capability(
        ("kind=complex",),
        "a TPU has no complex128, and emulates complex64, but not in every collective",
        rf"{_NOT_REWRITTEN}|C128 is not supported on TPU",
        "https://github.com/openxla/xla/issues/26995",
    ),
)
_ONE_GRAPH = "XLA on CPU runs only programs that are one and the same graph on every replica"
THREADS = tuple(
    Capability((pattern,), _ONE_GRAPH, None, _XLA + "csrc/runtime/pjrt_computation_client.cpp")
    for pattern in (
        "ranks_differ|source=odd_*|result=odd_unused|odd_eager=yes|late=yes|before_graph=yes",
        "breaks_graph|*=graph_break|*=custom_op|read=tolist|read=numpy|grad=*",
        "op=dist.reduce|op=dist.gather|op=dist.scatter|op=nn.reduce|op=nn.gather|op=nn.scatter",
        "op=dist.broadcast|op=nn.broadcast",
    )
)
CPU_RUNTIME = (
    Capability(("dtype=bfloat16", "reduces|op=funcol.broadcast"), "XLA on CPU cannot reduce bfloat16", None, _KERNELS),
    Capability(
        ("reduces|op=funcol.broadcast",),
        "XLA on CPU lacks this reduction",
        r"for datatype '\w+' is not supported|Unsupported reduction computation",
        _KERNELS,
    ),
    Capability(("untraced",), _ONE_GRAPH, r"Failed to get computation by hash", _KERNELS),
)


class _Xla(Backend):
    device_type = default_name = "xla"
    modes = ("eager", "openxla")
    nightly_modes = ()
    ladder = ("eager", "dynamo", "openxla")
    dtypes = ("float32", "int32", "bfloat16", "int64", "bool", "uint8", "float16", "complex64")
    pace = 0.25
    slowness = 6.0  # XLA compiles when a result is read, out of the heartbeat's sight
    reuses_graphs = False
    can_regroup = False  # and a failed program leaves lazy tensors that would join the next graph

    def inspect(self) -> dict[str, Any]:
        for name in _NARROWING:
            if os.environ.get(name, "0") not in ("", "0"):
                raise Unusable(f"{name} makes XLA narrow values, so no result would be exact; unset it")
        if util.find_spec("torch_xla") is None:
            raise Unusable("this interpreter has no torch-xla; use `make conform DEVICE=xla`, or set --python")
        # Counting chips reads sysfs. Selecting the TPU runtime without one would call a metadata server.
        os.environ["PJRT_DEVICE"] = "CPU"
        with _asking_which_tpu():
            from torch_xla._internal import tpu  # where there are chips, importing torch_xla asks

        facts: dict[str, Any] = {"devices": tpu.num_available_chips(), "torch_xla": metadata.version("torch_xla")}
        if facts["devices"]:
            _require_one_device_per_process(tpu)
            facts["device_name"] = Tpu.device
            facts |= {"libtpu": metadata.version("libtpu")} if util.find_spec("libtpu") else {}
        return facts

    def join(self, rank: int, world_size: int, store: Any) -> Any:
        import torch.distributed as dist
        import torch_xla
        import torch_xla.distributed.xla_backend

        # The runtime decides rank and world size. On a TPU the ranks come in another order than torchrun's.
        dist.init_process_group("xla", init_method="xla://")
        return torch_xla.device()

    def materialize(self) -> None:
        self.synchronize()

    def synchronize(self) -> None:
        import torch_xla

        self.launch(torch_xla.sync)


@contextmanager
def _asking_which_tpu() -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise
    except Exception as error:
        raise Unusable(
            f"torch-xla cannot tell which TPU this is ({error}); outside Google Cloud's own VMs, set "
            "TPU_SKIP_MDS_QUERY, TPU_ACCELERATOR_TYPE and the other variables that describe the slice"
        ) from error


def _require_one_device_per_process(tpu: Any) -> None:
    """Only ever call this where there are chips: like the TPU runtime, it may ask the cloud's metadata server."""
    with _asking_which_tpu():
        generation, hosts = tpu.version(), tpu.num_tpu_workers()
    if generation not in (4, 5, 6):
        raise Unusable(f"conform cannot drive a TPU v{generation}, having one rank for each chip; use v4, v5 or v6")
    if hosts > 1:
        raise Unusable(f"this TPU is a pod of {hosts} hosts, and conform drives one; use a single-host slice")


class Tpu(_Xla):
    device = "tpu"
    launcher = "tpu"
    whole_world = True

    @property
    def preamble(self) -> str:
        """By default a TPU multiplies float32 matrices in bfloat16."""
        return 'import torch_xla.backends; torch_xla.backends.set_mat_mul_precision("highest")'

    @property
    def label(self) -> str:
        return "XLA on TPU"

    def capabilities(self) -> Sequence[Capability]:
        return (*XLA, *TPU)

    def inspect(self) -> dict[str, Any]:
        if util.find_spec("torch_xla") is None:
            raise Unusable("found no TPU: this interpreter has no torch-xla; `make conform DEVICE=tpu` fetches it")
        if not (facts := super().inspect())["devices"]:
            raise Unusable("found no TPU chip that torch-xla can use; `make conform DEVICE=xla` runs XLA on CPU")
        return facts

    def world_sizes(self, profile: Sequence[int], asked: Sequence[int] | None, devices: int) -> list[int]:
        if asked and list(asked) != [devices]:
            raise Unusable(f"a TPU's world is all of its {devices} chips; leave out --world-sizes")
        return [devices]

    def world_size_for_files(self, devices: int) -> int:
        return devices

    def parallel_runs(self, world_size: int, devices: int) -> int:
        return 1

    def environment(self, slot: int, slots: int, devices: int) -> dict[str, str]:
        return {"PJRT_DEVICE": "TPU", **_NO_STORE}

    def warm(self, modes: Sequence[str]) -> None:
        warm_compiler("aot_eager")


class XlaOnCpu(_Xla):
    """Replicas meet in a collective only if they run one executable, so they take turns to launch:
    the first compiles it and the others find it in the cache."""

    device = launcher = "xla"
    set_up_failure = r"Termination timeout|rendezvous\.cc"  # replicas that compiled separately never meet

    @property
    def label(self) -> str:
        return "XLA on CPU"

    def capabilities(self) -> Sequence[Capability]:
        return (*XLA, *THREADS, *CPU_RUNTIME)

    def world_sizes(self, profile: Sequence[int], asked: Sequence[int] | None, devices: int) -> list[int]:
        return sorted(set(asked or ([2, 4] if len(profile) == 2 else profile)))

    def processes(self, world_size: int) -> int:
        return 1

    def environment(self, slot: int, slots: int, devices: int) -> dict[str, str]:
        return {
            "PJRT_DEVICE": "CPU",
            **_NO_STORE,
            # Else a 0-d input of 0 or 1 becomes a constant, and its replica gets an executable of its own.
            "XLA_NO_SPECIAL_SCALARS": "1",
        }

    def warm(self, modes: Sequence[str]) -> None:
        warm_compiler("aot_eager")
        import torch.testing._internal.distributed.multi_threaded_pg  # noqa: F401
        import torch_xla._dynamo.dynamo_bridge
        import torch_xla.distributed.xla_backend  # noqa: F401

    def start_ranks(self, process_rank: int, world_size: int, serve: Callable[[int], None]) -> None:
        from harness._backends.replicas import run_replicas

        self._together = threading.Barrier(world_size)
        self._changing = threading.Barrier(world_size)
        self._turn = threading.Lock()
        run_replicas(world_size, serve)

    def once(self, work: Callable[[], object]) -> None:
        if self._changing.wait() == 0:
            work()
        self._changing.wait()

    def launch(self, work: Callable[[], T]) -> T:
        self._together.wait()
        with self._turn:
            return work()
