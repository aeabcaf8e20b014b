"""Data parallel that never reduces its gradients. It has every name that a training file may define."""

import torch

mixed_precision = torch.bfloat16


def model():
    return torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False))


def batch(step):
    return (torch.randn(4, 2),)


def split(batch, rank, world_size):
    return (batch[0].chunk(world_size)[rank],)


def loss(model, x):
    return model(x).square().mean()


def parallelize(model, world_size, device):
    return model.to(device)


def optimizer(parameters):
    return torch.optim.SGD(parameters, 0.1)


def modules_to_compile(model):
    return [model[0]]
