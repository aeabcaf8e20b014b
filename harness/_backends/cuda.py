"""CUDA tensors: NCCL with one rank for each GPU, or another backend with ranks sharing GPUs."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

from harness._backends.base import C10D, COMMON_DTYPES, Backend, Capability, Unusable, warm_compiler
from harness._backends.gloo import GLOO, VENDOR
from harness._backends.nccl import NCCL
from harness._modes import EAGER, uses_inductor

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
        variables = super().environment(slot, slots, devices)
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
        self._try_gpus()
        facts = {"devices": torch.cuda.device_count(), "gpu": torch.cuda.get_device_name(0), "cuda": torch.version.cuda}
        if self.name == "nccl":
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

    def synchronize(self) -> None:
        import torch

        torch.cuda.synchronize()
