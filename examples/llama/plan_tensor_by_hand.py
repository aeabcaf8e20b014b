"""Tensor parallel with plain tensors for shards, and the two all-reduces written out."""

import torch
import torch.distributed as dist
from llama import batch, loss, model, optimizer
from styles import COLUMNS, ROWS


def summed(x):
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x)
    return x


class Enter(torch.autograd.Function):
    """Every rank uses the input, so its gradient is the sum of theirs."""

    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return summed(gradient)


class Leave(torch.autograd.Function):
    """Every rank has one term of the output."""

    @staticmethod
    def forward(_, x):
        return summed(x)

    @staticmethod
    def backward(_, gradient):
        return gradient


def cut(linear, dim):
    shard = linear.weight.detach().chunk(dist.get_world_size(), dim)[dist.get_rank()]
    linear.weight = torch.nn.Parameter(shard.clone(memory_format=torch.contiguous_format))


def parallelize(model, world_size, device):
    for layer in model.to(device).layers:
        for name in (*COLUMNS, *ROWS):
            cut(layer.get_submodule(name), dim=int(name in ROWS))
        for part in (layer.attn, layer.mlp):
            part.register_forward_pre_hook(lambda _, inputs: Enter.apply(*inputs))
            part.register_forward_hook(lambda _, inputs, output: Leave.apply(output))
    return model
