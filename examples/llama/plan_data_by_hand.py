"""Data parallel with an all-reduce for each gradient."""

import torch.distributed as dist
from llama import batch, loss, model, optimizer, split


def parallelize(model, world_size, device):
    def average(parameter):
        dist.all_reduce(parameter.grad)
        parameter.grad /= world_size

    for parameter in model.to(device).parameters():
        parameter.register_post_accumulate_grad_hook(average)
    return model
