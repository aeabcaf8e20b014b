"""Runs every program on one lasting thread, which has used DTensor before. Only the fixes make it forget anything."""

from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

from harness._backends.base import Backend
from harness._worker import execute, serve

thread = ThreadPoolExecutor(1)


def use_dtensor():
    from torch.distributed.tensor import DeviceMesh, DTensor

    DTensor.from_local(torch.ones(2), DeviceMesh("cpu", range(dist.get_world_size()))).sum()


Backend.warm_device = lambda *_: thread.submit(use_dtensor).result()
Backend.launch = lambda self, work: thread.submit(work).result()
execute.clear_dtensor_caches = serve.clear_dtensor_caches = lambda: None
