"""CUDA tensors: NCCL with one rank for each GPU, another backend with ranks sharing GPUs, or both on a lone GPU."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness._backends.base import C10D, COMMON_DTYPES, Backend, Capability, Unusable, warm_compiler
from harness._backends.gloo import GLOO, VENDOR
from harness._backends.nccl import NCCL
from harness._modes import EAGER, uses_inductor

_GLOO = C10D + "ProcessGroupGloo.cpp"
_CPU_ONLY, _NOT_COALESCED = (
    "Gloo coalesces all-reduces only on the CPU",
    r"allreduce_coalesced: unsupported device type",
)
GLOO_ON_CUDA = (
    *GLOO,
    Capability(
        ("op=dist.send|op=dist.isend|op=dist.batch_isend_irecv",),
        "Gloo sends only CPU tensors",
        None,
        "https://docs.pytorch.org/docs/stable/distributed.html#backends",
    ),
    Capability(
        ("op=dist.all_gather_coalesced",),
        "Gloo's coalesced gather reads CUDA tensors as host memory",
        None,
        "https://github.com/pytorch/pytorch/issues/152645",
    ),
    Capability(("op=*.all_reduce_coalesced",), _CPU_ONLY, _NOT_COALESCED, _GLOO, always=True),
    Capability((), f"{_CPU_ONLY}, also for a coalescing manager or a pass", _NOT_COALESCED, _GLOO),
    Capability(
        ("op=nn.gather", "grad=inputs"),
        "Gloo cannot copy an expanded gradient to the host",
        r"more than one element of the written-to tensor",
        _GLOO,
    ),
)
# Allowances are measured in the dtype's own precision. By default cuDNN and cuBLAS compute in less.
_FULL_PRECISION = (
    "import torch; torch.backends.cudnn.allow_tf32 = "
    "torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = "
    "torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False"
)
_SPARE_BLOCKS = (1 << 20, 32 << 20)  # bytes, so that the allocator's small and large pools both have a block to fill


class Cuda(Backend):
    device = device_type = "cuda"
    default_name = "nccl"
    nightly_modes: tuple[str, ...] = ("inductor_reorder", "inductor_cudagraphs")
    slowness = 4.0  # a group's first call sets up its communicator
    costly_groups = True  # a communicator takes seconds, and so does a new worker's start on its GPU

    def __init__(self, name: str | None) -> None:
        super().__init__(name)
        self._exclusive = self.name != "gloo"
        self.has_flight_recorder = self.name == "nccl"
        if self.name == "nccl":
            self.dtypes = (*COMMON_DTYPES, "int16", "float8_e4m3fn", "float8_e5m2")
        else:
            self.nightly_modes = ("inductor_reorder",)  # only NCCL can be captured in a CUDA graph

    @property
    def preamble(self) -> str:
        gloos = [Path(__file__).with_name("gloo_on_cuda.py").read_text()] if self.name == "gloo" else []
        return "\n".join([_FULL_PRECISION, *gloos])

    def give_way(self, users_code: str) -> str:
        """torch raises if TF32 is set in both of its ways, so cuDNN's default comes back for a user of the newer."""
        return "import torch; torch.backends.cudnn.allow_tf32 = True" if "fp32_precision" in users_code else ""

    def by_default(self, devices: int) -> Backend:
        return OneGpu() if devices == 1 else self

    def capabilities(self) -> Sequence[Capability]:
        return {"nccl": NCCL, "gloo": GLOO_ON_CUDA}.get(self.name, VENDOR)

    def world_sizes(self, profile: Sequence[int], asked: Sequence[int] | None, devices: int) -> list[int]:
        if asked and self._exclusive and max(asked) > devices:
            raise Unusable(
                f"{max(asked)} ranks of {self.name} need as many GPUs, and there are {devices}; "
                "lower --world-sizes, or share GPUs with --backend gloo"
            )
        fitting = [size for size in profile if size <= devices or not self._exclusive]
        return sorted(set(asked or [*fitting, devices]))

    def parallel_runs(self, world_size: int, devices: int) -> int:
        return max(1, devices // world_size)

    def environment(self, slot: int, slots: int, devices: int) -> dict[str, str]:
        # Else an import that asks whether there is a GPU would start CUDA, which no forked worker survives.
        variables = super().environment(slot, slots, devices) | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        if slots > 1:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            gpus = visible.split(",") if visible else [str(index) for index in range(devices)]
            share = devices // slots
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[slot * share : (slot + 1) * share])
        return variables

    def notices(self, devices: int) -> list[str]:
        if not self._exclusive:
            return ["Gloo's coalesced gather crashes on CUDA tensors, so conform sends those through its plain gather."]
        if devices > 1:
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
        self._try_gpus()
        facts = {"devices": torch.cuda.device_count(), "gpu": torch.cuda.get_device_name(0), "cuda": torch.version.cuda}
        if self.at(1).name == "nccl":
            if not dist.is_nccl_available():
                raise Unusable("this torch was built without NCCL; use another build, or --backend gloo")
            facts["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
        return facts

    def _try_gpus(self) -> None:
        """torch names a driver that is too old, or a GPU that the build has no code for, only in a warning."""
        import torch

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            problem = "" if torch.cuda.is_available() else "torch sees no CUDA GPU"
            try:
                for index in range(0 if problem else torch.cuda.device_count()):
                    (torch.ones(1, device=torch.device(self.device_type, index)) + 1).item()
            except RuntimeError as error:
                problem = f"torch cannot compute on a GPU ({str(error).strip().splitlines()[0]})"
        if problem and caught:
            said = " ".join(" ".join(str(warning.message) for warning in caught).split())
            raise Unusable(
                f'{problem}, and warns "{said[:700]}"; this build needs a driver and a GPU for CUDA '
                f"{torch.version.cuda}: update the driver, or choose a build that suits them with PYTHON"
            )
        if problem:
            raise Unusable(f"{problem}; check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES")

    def select_device(self) -> Any:
        import torch

        index = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
        torch.cuda.set_device(index)
        return torch.device(self.device_type, index)

    def join(self, rank: int, world_size: int, store: Any) -> Any:
        device = super().join(rank, world_size, store)
        # This builds the communicator too, under the deadline for joining and not under a case's.
        if not self.group_works(device, 1):
            raise Unusable(f"the first all-reduce of a new {self.name} group gave a wrong sum")
        return device

    def warm_device(self, device: Any, modes: Sequence[str]) -> None:
        import torch

        # cuBLAS and autograd's device threads each start on first use.
        weight = torch.ones(2, 2, device=device, requires_grad=True)
        (weight @ weight).sum().backward()
        if any(map(uses_inductor, modes)):
            self.warm_up_error = warm_compiler("inductor", device)
        elif list(modes) != [EAGER]:
            warm_compiler("aot_eager", device)

    def poison_free_memory(self, device: Any, byte: int) -> None:
        """The caching allocator hands back old blocks as they are. A CUDA graph's pool is left alone: blocks that
        look free there may be in use."""
        import torch

        if torch.cuda.get_allocator_backend() != "native":  # the others cannot list their blocks
            return
        for size in _SPARE_BLOCKS:
            torch.empty(size, dtype=torch.uint8, device=device)
        self.synchronize()
        for segment in torch.cuda.memory_snapshot():
            ours = segment["device"] == device.index and not any(segment["segment_pool_id"])
            for block in (block for block in segment["blocks"] if ours and block["state"] == "inactive"):
                view = torch.empty(0, dtype=torch.uint8, device=device)
                view.set_(torch._C._construct_storage_from_data_pointer(block["address"], view.device, block["size"]))
                view.fill_(byte)
        self.synchronize()

    def synchronize(self) -> None:
        import torch

        torch.cuda.synchronize()


class OneGpu(Cuda):
    """NCCL takes one rank for each GPU, and one rank exchanges nothing. So cases of more ranks run on Gloo."""

    default_name = "nccl+gloo"

    def __init__(self) -> None:
        super().__init__(None)
        self._alone, self._shared = Cuda("nccl"), Cuda("gloo")
        self.nightly_modes = self._alone.nightly_modes

    def at(self, world_size: int) -> Backend:
        return self._alone if world_size == 1 else self._shared

    def world_sizes(self, profile: Sequence[int], asked: Sequence[int] | None, devices: int) -> list[int]:
        return sorted(set(asked or (1, 2)))

    def parallel_runs(self, world_size: int, devices: int) -> int:
        return 1

    def notices(self, devices: int) -> list[str]:
        shared = "One GPU gives NCCL only one rank, so cases of several ranks run on Gloo, with CUDA tensors."
        return [shared, *self._shared.notices(devices)]
