"""Where a GPU differs from the CPU, on CPU tensors: what it cannot compute, how it words errors, the blocks that its
allocator keeps, and Inductor's estimates for a model that torch does not list."""

import os
import re
import sys
import warnings
from unittest.mock import Mock, patch

import torch
import torch._inductor.utils

from harness._worker import execute

WORDING = {
    r"(?s).*can't allocate memory.*": "CUDA out of memory. Tried to allocate 256.00 GiB",
    r"expected m1 and m2 to have the same dtype": "expected mat1 and mat2 to have the same dtype",
    r"(?s).*(Expected reduction dim|to have non-zero size).*": "CUDA error: invalid configuration argument",
}
torch.standin_library = torch.library.Library("aten", "IMPL")
torch.standin_block = torch.zeros(1 << 12, dtype=torch.uint8)  # free, as far as the allocator knows


def reworded(error, describe=execute.describe):
    raised = describe(error)
    for cpus, gpus in WORDING.items():
        raised["message"] = re.sub(cpus, gpus, raised["message"], count=1)
    return raised


def only_floats(name):
    kernel = torch.library.get_kernel(f"aten::{name}", "CPU")

    def multiply(keys, left, *rest, **keywords):
        if not (left.is_floating_point() or left.is_complex()):
            raise NotImplementedError(f'"addmm_cuda" not implemented for {left.dtype}')
        return kernel.call_boxed(keys, left, *rest, **keywords)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.standin_library.impl(name, torch.compiler.disable(multiply), "CPU", with_keyset=True)


def snapshot():
    block = {"address": torch.standin_block.data_ptr(), "size": torch.standin_block.numel(), "state": "inactive"}
    gpu = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
    return [{"device": gpu, "segment_pool_id": (0, 0), "blocks": [block]}]


def tflops(dtype, *, estimate=torch._inductor.utils.get_device_tflops):
    triton = Mock(**{"get_max_simd_tflops.return_value": 50, "get_max_tensorcore_tflops.return_value": 400})
    with (
        patch.dict(sys.modules, {"triton": triton, "triton.testing": triton}),
        patch("torch.cuda.is_available", return_value=True),
        patch("torch.cuda.get_device_name", return_value="stand-in"),
        patch("torch.cuda.get_device_capability", return_value=(9, 0)),
    ):
        return estimate(dtype)


execute.describe = reworded
only_floats("mm"), only_floats("mm.out")
torch.cuda.get_allocator_backend, torch.cuda.memory_snapshot = lambda: "native", snapshot
# Before the estimators import them by name.
torch._inductor.utils.get_device_tflops, torch._inductor.utils.get_gpu_dram_gbps = tflops, lambda: 2000
