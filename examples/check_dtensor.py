"""A DTensor redistribution: conform check examples/check_dtensor.py"""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard


def whole(world_size: int) -> torch.Tensor:
    return torch.arange(4.0 * world_size**2).view(2 * world_size, 2 * world_size)


def inputs(rank: int, world_size: int, device: torch.device) -> tuple[DTensor]:
    rows = whole(world_size).chunk(world_size)[rank].to(device)
    return (DTensor.from_local(rows, init_device_mesh(device.type, (world_size,)), [Shard(0)]),)


def program(by_rows: DTensor) -> torch.Tensor:
    return (2 * by_rows).redistribute(placements=[Shard(1)]).to_local()


def expected(rank: int, world_size: int) -> torch.Tensor:
    return 2 * whole(world_size).chunk(world_size, dim=1)[rank]
