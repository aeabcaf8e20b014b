"""Every collective of the installed torch has a case, or a reason here for having none."""

import inspect
from fnmatch import fnmatchcase

import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.nn.functional as nn

REASONS = {
    "dist.*object*": "pickles on top of the tensor collectives, and is never compiled",
    "dist.monitored_barrier": "a Gloo debugging aid that moves no tensor",
    "dist.recv": "the other half of dist.send's case",
    "dist.irecv": "the other half of dist.isend's case",
    "funcol.*_inplace": "Dynamo's replacements, which every compiled dist case runs",
    "funcol.wait_tensor*": "drawn as the `wait` and `before_graph` options of every functional case",
    "funcol.allow_inflight*": "drawn as the `before_graph` option",
    "funcol.*_backward": "run by the cases with gradients",
    "funcol.*_setup_context": "run by the cases with gradients",
}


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
    yield from (f"dist.{function.__name__}" for function in funcol.traceable_collective_remaps)


def test_no_collective_is_forgotten(catalog):
    covered = {name for op in catalog.values() for name in (op.function, *op.also)}
    found = set(collectives())
    assert len(found) > 50
    assert not {name for name in found - covered if not any(fnmatchcase(name, glob) for glob in REASONS)}
