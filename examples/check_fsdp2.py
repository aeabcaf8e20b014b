"""An FSDP2 step. With no `expected`, the loss and every parameter's gradient must agree with eager's."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def inputs(rank: int, world_size: int, device: torch.device) -> tuple[torch.nn.Module, torch.Tensor]:
    batch = torch.randn(4, 8, device=device)
    torch.manual_seed(0)  # the same weights on every rank
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4)).to(device)
    fully_shard(model, mesh=init_device_mesh(device.type, (world_size,)))
    return model, batch


def program(model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
    return torch.square(model(batch)).mean()
