"""XLA replicas as threads on the CPU runtime. Repro scripts carry a copy of the function."""

import os
from collections.abc import Callable

import torch


def run_replicas(world_size: int, replica: Callable[[int], None]) -> None:
    os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES=str(world_size), XLA_THREAD_POOL_SIZE=str(4 * world_size))
    os.environ.pop("TORCHELASTIC_RUN_ID", None)  # under torchrun, XLA would make each process one replica
    import torch_xla.distributed.xla_backend
    from torch.testing._internal.distributed.multi_threaded_pg import _install_threaded_pg
    from torch_xla._internal import pjrt

    _install_threaded_pg()  # a default group for each thread
    torch._C._distributed_c10d._set_thread_isolation_mode(True)  # type: ignore[attr-defined]
    xla, xm = torch_xla._XLAC, torch_xla.core.xla_model
    # Waiting for every device would wait for a replica whose turn has not come.
    xm.wait_device_ops = lambda *_: xla._xla_wait_device_ops(xla._xla_real_devices([str(torch_xla.device())]))
    pjrt._run_thread_per_device(0, 1, lambda: replica(torch_xla.runtime.global_ordinal()), pjrt.initialize_multiprocess)
