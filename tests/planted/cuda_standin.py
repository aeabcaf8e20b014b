"""Lets the CUDA backend's own code run without a GPU: CPU tensors for the device, with a GPU's habits from
cuda_habits.py, and nccl_rules.py for the transport unless the group is Gloo's.

STANDIN_GPUS stand-in GPUs are visible. STANDIN_LOG names a file for the devices chosen and the groups made.
"""

import functools
import os
import runpy
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist

from harness._backends import cuda

real_init, real_inspect = dist.init_process_group, cuda.Cuda.inspect


def load(name):
    return runpy.run_path(str(Path(__file__).with_name(name)), {"record": record})


def record(event):
    with Path(os.environ["STANDIN_LOG"]).open("a") as log:
        log.write(event + "\n")


def inspect(self):
    """torch itself asks these questions too, so they are answered yes only while the backend asks."""
    with (
        patch("torch.backends.cuda.is_built", return_value=True),
        patch("torch.cuda.is_available", return_value=True),
        patch("torch.cuda.get_device_name", return_value="stand-in"),
        patch("torch.distributed.is_nccl_available", return_value=True),
    ):
        return real_inspect(self)


@functools.cache
def become_nccl():
    dist.get_backend = lambda group=None: dist.Backend.NCCL
    dist.ProcessGroupGloo.name = lambda self: "nccl"
    return load("nccl_rules.py")


@functools.cache
def gather_as_on_cuda():
    text = cuda.Cuda("gloo").preamble
    exec(text.replace('"CUDA")', '"CPU")'), scope := {})
    return scope


def init_process_group(backend, **keywords):
    if backend == "nccl":
        become_nccl()["state"]["generation"] += 1
    else:
        gather_as_on_cuda()
    real_init("gloo", **keywords)


cuda.Cuda.inspect = inspect
cuda.Cuda.device_type = "cpu"
torch.cuda.nccl.version = lambda: (0, 0, 0)
torch.cuda.device_count = lambda: int(os.environ.get("STANDIN_GPUS", "2"))
if "RANK" in os.environ:
    load("backward_thread.py")
    load("cuda_habits.py")
    torch.cuda.set_device = lambda index: record(f"set_device {index}")
    torch.cuda.synchronize = lambda: None
    dist.init_process_group = init_process_group
    # Dynamo takes a 0-d float64 tensor for a Python float, but only on the CPU.
    os.environ["TENSORIFY_PYTHON_SCALARS"] = "0"
