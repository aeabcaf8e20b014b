"""Data parallel with DDP."""

from llama import batch, loss, model, optimizer, split
from torch.nn.parallel import DistributedDataParallel


def parallelize(model, world_size, device):
    return DistributedDataParallel(model.to(device))
