"""FSDP2, with each block compiled by itself."""

from llama import batch, loss, model, optimizer, split
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def parallelize(model, world_size, device):
    mesh = init_device_mesh(device.type, (world_size,))
    for layer in model.to(device).layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def modules_to_compile(model):
    return model.layers
