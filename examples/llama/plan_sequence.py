"""Tensor and sequence parallel. Every rank gets the whole batch."""

from llama import batch, loss, model, optimizer
from styles import sequence_parallel
from torch.distributed.device_mesh import init_device_mesh


def parallelize(model, world_size, device):
    return sequence_parallel(model.to(device), init_device_mesh(device.type, (world_size,)))
