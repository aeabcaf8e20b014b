"""Inductor's disk cache serves a graph that was compiled for another group. Exits non-zero while that is so.

Two jobs share a cache folder, as they do by default. The argument says what differs between them:

size  The gradient of an average is divided by the first job's world size, silently. Needs `funcol.reduce`.
name  A legacy op finds its group by ranks, and the graph keeps that group's serial number.
"""

import os
import sys
import tempfile
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

ROWS, COLUMNS = [[0, 1], [2, 3]], [[0, 2], [1, 3]]
JOBS = {"size": [(3, []), (2, [])], "name": [(4, ROWS + COLUMNS), (4, COLUMNS + ROWS)]}


def gradient_of_average(wrap: Callable) -> list[float]:
    x = torch.ones(2, requires_grad=True)
    wrap(lambda x: funcol.reduce(x, 0, "avg", dist.group.WORLD))(x).sum().backward()
    return x.grad.tolist()


def sum_of_row(wrap: Callable) -> list[float]:
    ops, row = torch.ops.c10d_functional, ROWS[dist.get_rank() // 2]
    return wrap(lambda x: ops.wait_tensor(ops.all_reduce(x, "sum", "", row, 2)))(torch.ones(2)).tolist()


def job(rank: int, differs: str, store: str, world_size: int, groups: list[list[int]]) -> None:
    dist.init_process_group("gloo", store=dist.FileStore(store, -1), rank=rank, world_size=world_size)
    for ranks in groups:
        dist.new_group(ranks)
    compute = gradient_of_average if differs == "size" else sum_of_row
    eager, compiled = compute(lambda function: function), compute(torch.compile)
    dist.barrier()
    assert compiled == eager, f"rank {rank}: compiled gives {compiled}, eager {eager}"
    os._exit(0)


if __name__ == "__main__":
    if len(sys.argv) != 2 or (differs := sys.argv[1]) not in JOBS:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCHINDUCTOR_CACHE_DIR=folder, TORCHINDUCTOR_COMPILE_THREADS="1")
        for number, (world_size, groups) in enumerate(JOBS[differs], 1):
            torch.multiprocessing.spawn(job, (differs, f"{folder}/{number}", world_size, groups), nprocs=world_size)
            print(f"Job {number} is right.")
