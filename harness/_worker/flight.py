"""Reads torch's flight recorder: the collectives that this rank has issued, and how far each got."""

import pickle
from typing import Any

import torch
import torch.distributed as dist


def recorded(device: Any) -> list[dict[str, Any]]:
    """Oldest first. Each kind of group records in a place of its own."""
    c10d, world = torch._C._distributed_c10d, dist.group.WORLD
    assert world is not None
    name = world._get_backend(device).name()
    if world in getattr(dist.distributed_c10d._world, "pg_flight_recorder_hooks", ()):  # from torch 2.16
        dump = c10d._dump_fr_trace(includeStackTraces=False, backend=name)  # type: ignore[attr-defined]
    elif name == "nccl":
        dump = c10d._dump_nccl_trace(includeStackTraces=False)  # type: ignore[attr-defined]
    else:
        dump = c10d._dump_fr_trace(includeStackTraces=False)  # type: ignore[attr-defined]
    entries: list[dict[str, Any]] = pickle.loads(dump).get("entries", [])
    return entries
