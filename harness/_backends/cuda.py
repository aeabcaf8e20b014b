"""CUDA tensors: NCCL with one rank for each GPU, or another transport with ranks sharing GPUs."""

import os
import pickle
import pprint
from collections.abc import Sequence
from typing import Any

from harness._backends.base import C10D, COMMON_DTYPES, Backend, Capability, Unusable
from harness._backends.gloo import ANY_BACKEND, GLOO, VENDOR

_UTILS = C10D + "NCCLUtils.cpp"
_GROUP = C10D + "ProcessGroupNCCL.cpp"

NCCL = (
    *(capability for capability in ANY_BACKEND if capability.pattern),
    Capability(("dtype=int16",), "NCCL has no int16", r"Unconvertible NCCL type|not supported for NCCL", _UTILS),
    Capability(("kind=float8",), "float8 depends on the build and the GPU", r"(?i)float8|fp8", _UTILS),
    Capability(
        ("reduce=band|reduce=bor|reduce=bxor",),
        "NCCL has no bitwise ops",
        r"Cannot use ReduceOp.B\w+ with NCCL",
        _GROUP,
    ),
    Capability(("reduce=premul_sum",), "PREMUL_SUM takes only some floats", r"PreMulSum Data type must be", _GROUP),
    Capability(
        ("op=dist.all_gather_coalesced",),
        "NCCL has no list form of it",
        r"does not support allgather_coalesced",
        _GROUP,
    ),
)
GLOO_ON_CUDA = (
    *GLOO,
    Capability(
        ("op=dist.send|op=dist.isend|op=dist.batch_isend_irecv",),
        "Gloo sends only CPU tensors",
        None,
        "https://docs.pytorch.org/docs/stable/distributed.html#backends",
    ),
    Capability((), "Gloo lacks this on CUDA", r"unsupported device type|No backend type associated", C10D),
)


class Cuda(Backend):
    name = device_type = "cuda"
    default_transport = "nccl"
    nightly_modes: tuple[str, ...] = ("inductor_reorder", "inductor_cudagraphs")
    slowness = 4.0  # a group's first call sets up its communicator

    def __init__(self, transport: str | None) -> None:
        super().__init__(transport)
        self._exclusive = self.transport != "gloo"
        if self.transport == "nccl":
            self.dtypes = (*COMMON_DTYPES, "int16", "float8_e4m3fn", "float8_e5m2")
        else:
            self.nightly_modes = ("inductor_reorder",)  # only NCCL can be captured in a CUDA graph

    def capabilities(self) -> Sequence[Capability]:
        return {"nccl": NCCL, "gloo": GLOO_ON_CUDA}.get(self.transport, VENDOR)

    def world_sizes(self, profile: Sequence[int], asked: Sequence[int] | None, devices: int) -> list[int]:
        if asked and self._exclusive and max(asked) > devices:
            raise Unusable(
                f"{max(asked)} ranks of {self.transport} need as many GPUs, and there are {devices}; "
                "lower --world-sizes, or share GPUs with --backend gloo"
            )
        fitting = [size for size in profile if size <= devices or not self._exclusive]
        return sorted(set(asked or [*fitting, devices]))

    def parallel_runs(self, world_size: int, devices: int) -> int:
        return max(1, devices // world_size)

    def environment(self, slot: int, slots: int, devices: int) -> dict[str, str]:
        # The second name replaces the first in newer releases.
        variables = {"TORCH_NCCL_TRACE_BUFFER_SIZE": "256", "TORCH_FR_BUFFER_SIZE": "256"}
        if slots > 1:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            gpus = visible.split(",") if visible else [str(index) for index in range(devices)]
            share = devices // slots
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[slot * share : (slot + 1) * share])
        return variables

    def notices(self, devices: int) -> list[str]:
        if devices > 1 or not self._exclusive:
            return []
        return [
            "One GPU means one rank, so no data crosses between ranks: faults of order, shape and timing "
            "cannot show. --backend gloo runs several ranks on CUDA tensors."
        ]

    def inspect(self) -> dict[str, Any]:
        import torch
        import torch.distributed as dist

        if not torch.backends.cuda.is_built():
            raise Unusable(f"torch {torch.__version__} is a CPU build; choose a CUDA build with PYTHON or TORCH")
        if not torch.cuda.is_available():
            raise Unusable("torch sees no CUDA GPU; check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES")
        facts = {
            "devices": torch.cuda.device_count(),
            "gpu": torch.cuda.get_device_name(0),
            "cuda": torch.version.cuda,
        }
        if self.transport == "nccl":
            if not dist.is_nccl_available():
                raise Unusable("this torch was built without NCCL; use another build, or --backend gloo")
            facts["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
        return facts

    def select_device(self) -> Any:
        import torch

        index = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
        torch.cuda.set_device(index)
        return torch.device(self.device_type, index)

    def join(self, rank: int, world_size: int, store: Any) -> Any:
        import torch
        import torch.distributed as dist

        device = super().join(rank, world_size, store)
        # Build the communicator now, under the deadline for joining and not under a case's.
        dist.all_reduce(torch.zeros(1, device=device))
        self.synchronize()
        return device

    def synchronize(self) -> None:
        import torch

        torch.cuda.synchronize()

    def diagnostics(self) -> str:
        import torch

        dump = getattr(torch._C._distributed_c10d, "_dump_nccl_trace", None)
        if dump is None or self.transport != "nccl":
            return ""
        entries = pickle.loads(dump(includeStackTraces=False)).get("entries", [])
        return "NCCL flight recorder, newest last:\n" + pprint.pformat(entries[-6:], compact=True, width=120)
