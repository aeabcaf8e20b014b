"""Tensor and sequence parallel within pairs of ranks, and FSDP2 across the pairs. Give it 4 ranks."""

import llama
from llama import batch, loss, model, optimizer
from styles import sequence_parallel
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def split(batch, rank, world_size):
    return llama.split(batch, rank // 2, world_size // 2)


def shard(model, world_size, device):
    mesh = init_device_mesh(device.type, (world_size // 2, 2), mesh_dim_names=("data", "tensor"))
    sequence_parallel(model.to(device), mesh["tensor"])
    for layer in model.layers:
        fully_shard(layer, mesh=mesh["data"])
    return fully_shard(model, mesh=mesh["data"])


def parallelize(model, world_size, device):
    sharded = shard(model, world_size, device)
    # The copy waits for the embedding's collective. fault_pending_input.py shows what happens without it.
    sharded.embed.register_forward_hook(lambda _, inputs, output: output.clone())
    return sharded


def modules_to_compile(model):
    return model.layers
