"""FSDP2 over blocks whose activations are computed again in the backward pass."""

import plan_fsdp
from llama import batch, loss, model, optimizer, split
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper


def parallelize(model, world_size, device):
    for at, layer in enumerate(model.layers):
        model.layers[at] = checkpoint_wrapper(layer)
    return plan_fsdp.parallelize(model, world_size, device)
