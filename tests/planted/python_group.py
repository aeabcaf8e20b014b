"""A vendor's backend in miniature: a process group in Python that exchanges tensors through the store."""

import functools
import io

import torch
import torch.distributed as dist

COMBINE = {"SUM": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum}


def finished():
    future = torch.futures.Future()
    future.set_result([])
    return torch._C._distributed_c10d._create_work_from_future(future)


class StoreGroup(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.store, self.calls = store, 0

    def getBackendName(self):
        return "store"

    @property
    def group_name(self):
        return dist.distributed_c10d._world.pg_names[self]

    @torch.compiler.disable
    def exchange(self, tensor):
        self.calls += 1
        buffer = io.BytesIO()
        torch.save(tensor.detach().clone(), buffer)
        self.store.set(f"{self.calls}/{self.rank()}", buffer.getvalue())
        return [torch.load(io.BytesIO(self.store.get(f"{self.calls}/{peer}"))) for peer in range(self.size())]

    def allreduce(self, tensors, options):
        combine = next((f for name, f in COMBINE.items() if options.reduceOp == getattr(dist.ReduceOp, name)), None)
        if combine is None:
            raise NotImplementedError("this reduce op")
        tensors[0].data.copy_(functools.reduce(combine, self.exchange(tensors[0])))
        return finished()


dist.Backend.register_backend("store", StoreGroup, devices=["cpu"])
