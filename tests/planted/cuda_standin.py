"""Lets the CUDA backend's own code run without a GPU: CPU tensors for the device, nccl_rules.py for the transport.

STANDIN_GPUS stand-in GPUs are visible. STANDIN_LOG names a file for the devices chosen and the groups made.
"""

import os
import runpy
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist

from harness._backends import cuda

real_init, real_inspect = dist.init_process_group, cuda.Cuda.inspect


def inspect(self):
    """torch itself asks these questions too, so they are answered yes only while the backend asks."""
    with (
        patch("torch.backends.cuda.is_built", return_value=True),
        patch("torch.cuda.is_available", return_value=True),
        patch("torch.cuda.get_device_name", return_value="stand-in"),
        patch("torch.distributed.is_nccl_available", return_value=True),
    ):
        return real_inspect(self)


def init_process_group(backend, **keywords):
    assert backend == "nccl"
    rules["state"]["generation"] += 1
    real_init("gloo", **keywords)


cuda.Cuda.inspect = inspect
cuda.Cuda.device_type = "cpu"
torch.cuda.nccl.version = lambda: (0, 0, 0)
torch.cuda.device_count = lambda: int(os.environ.get("STANDIN_GPUS", "2"))
if "RANK" in os.environ:
    rules = runpy.run_path(str(Path(__file__).with_name("nccl_rules.py")))
    torch.cuda.set_device = lambda index: rules["record"](f"set_device {index}")
    torch.cuda.synchronize = rules["synchronize"]
    dist.init_process_group = init_process_group
    dist.get_backend = lambda group=None: dist.Backend.NCCL
    dist.ProcessGroupGloo.name = lambda self: "nccl"
    # Dynamo takes a 0-d float64 tensor for a Python float, but only on the CPU.
    os.environ["TENSORIFY_PYTHON_SCALARS"] = "0"
