"""Lets the CUDA backend's own code run without a GPU: CPU tensors for the device, Gloo for the transport.

Two stand-in GPUs are visible. The fixes for Gloo's own faults are applied, since NCCL does not have them.
"""

import os
import re

import torch
import torch.distributed as dist

from harness import fixes
from harness._backends import cuda, gloo

real_init, real_backend = dist.init_process_group, dist.get_backend


def record(event):
    with open(os.environ["STANDIN_LOG"], "a") as log:  # noqa: PTH123
        log.write(event + "\n")


def inspect(self):
    """torch itself asks these questions too, so they are answered yes only while the backend asks."""
    from unittest.mock import patch

    with (
        patch("torch.backends.cuda.is_built", return_value=True),
        patch("torch.cuda.is_available", return_value=True),
        patch("torch.cuda.get_device_name", return_value="stand-in"),
        patch("torch.distributed.is_nccl_available", return_value=True),
    ):
        return real_inspect(self)


def init_process_group(backend, **keywords):
    assert backend == "nccl"
    real_init("gloo", **keywords)


def in_nccl_words(run):
    """Where Gloo refuses what NCCL takes or words its refusal otherwise, the case says nothing of our code."""

    def translated(self, request):
        reply = run(self, request)
        patterns = "|".join(capability.pattern for capability in gloo.GLOO if capability.pattern)
        if reply["error"] and re.search(f"{patterns}|PREMUL_SUM", reply["error"]["message"]):
            reply["status"] = "missing"
        return reply

    return translated


real_inspect = cuda.Cuda.inspect
cuda.Cuda.inspect = inspect
cuda.Cuda.device_type = "cpu"
torch.cuda.nccl.version = lambda: (0, 0, 0)
torch.cuda.device_count = lambda: 2
torch.cuda.set_device = lambda index: record(f"set_device {index}")
torch.cuda.synchronize = lambda: record("synchronize")
dist.init_process_group = init_process_group
dist.get_backend = lambda group=None: "nccl" if group is None else real_backend(group)
if "RANK" in os.environ:
    from harness._worker.execute import Runner

    Runner.run = in_nccl_words(Runner.run)
    fixes.apply("gloo_stacked", "gloo_strides", "gloo_bool_sum", "scalar_gather")
