"""Trains a column-parallel layer with a stacked gather, compiled whole, and checks it against one process.

torchrun --nproc-per-node 2 examples/tensor_parallel.py
"""

import torch
import torch.distributed as dist

from harness import fixes

RATE = 0.1


def step(shard: torch.Tensor, x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Updates this rank's columns. In-place collectives have no autograd, so the gradient is by hand."""
    local = torch.tanh(x @ shard)
    stacked = local.new_empty(dist.get_world_size(), *local.shape)
    dist.all_gather_into_tensor(stacked, local)
    error = stacked.transpose(0, 1).flatten(1) - target
    own_error = error.chunk(dist.get_world_size(), dim=1)[dist.get_rank()]
    shard -= RATE * x.T @ (2 * own_error * (1 - local**2)) / error.numel()
    return error.square().mean()


def main() -> None:
    fixes.apply()
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    weight = torch.randn(6, 3 * size, requires_grad=True)
    shard = weight.detach().chunk(size, dim=1)[rank].clone()
    optimizer, compiled = torch.optim.SGD([weight], RATE), torch.compile(step, fullgraph=True)
    for _ in range(10):
        x, target = torch.randn(5, 6), torch.randn(5, 3 * size)
        loss = (torch.tanh(x @ weight) - target).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        torch.testing.assert_close(compiled(shard, x, target), loss.detach())
    torch.testing.assert_close(shard, weight.detach().chunk(size, dim=1)[rank])
    print(f"rank {rank} matches the single-process run")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
