"""Prints the collectives and Dynamo remaps of the torch that runs it."""

import importlib.util
import inspect

import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.nn.functional as nn


def functions(prefix, module):
    for name, function in inspect.getmembers(module, inspect.isfunction):
        if function.__module__ == module.__name__ and not name.startswith("_"):
            yield f"{prefix}.{name}", function


def collectives():
    for name, function in functions("dist", dist.distributed_c10d):
        words = ("gather", "scatter", "reduce", "broadcast", "send", "recv", "barrier", "all_to_all")
        if any(word in name for word in words) or "async_op" in inspect.signature(function).parameters:
            yield name
    yield from (name for name, _ in (*functions("funcol", funcol), *functions("nn", nn)))
    if public := importlib.util.find_spec("torch.distributed.functional_collectives"):
        module = importlib.import_module(public.name)
        yield from (f"dist.functional_collectives.{name}" for name in module.__all__ if name.islower())
    yield from (f"dist.{function.__name__}" for function in funcol.traceable_collective_remaps)


print(*collectives())
