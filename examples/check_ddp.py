"""A DDP step. With no `expected`, the loss and every parameter's gradient must agree with eager's."""

import torch
from torch.nn.parallel import DistributedDataParallel


def inputs(rank: int, world_size: int, device: torch.device) -> tuple[torch.nn.Module, torch.Tensor]:
    batch = torch.randn(4, 8, device=device)
    torch.manual_seed(0)  # the same weights on every rank
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4)).to(device)
    return DistributedDataParallel(model), batch


def program(model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
    return torch.square(model(batch)).mean()
