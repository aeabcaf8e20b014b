"""Reads torch's flight recorder: the collectives that this rank has issued. A repro script carries a copy."""

import pickle
from math import prod
from typing import Any

import torch
import torch.distributed as dist


def recorded(device: Any, stacks: bool = False) -> list[dict[str, Any]]:
    """Oldest first. Each kind of group records in a place of its own."""
    c10d, world = torch._C._distributed_c10d, dist.group.WORLD
    assert world is not None
    name = world._get_backend(device).name()
    if world in getattr(dist.distributed_c10d._world, "pg_flight_recorder_hooks", ()):  # from torch 2.16
        dump = c10d._dump_fr_trace(includeStackTraces=stacks, backend=name)  # type: ignore[attr-defined]
    elif name == "nccl":
        dump = c10d._dump_nccl_trace(includeStackTraces=stacks)  # type: ignore[attr-defined]
    else:
        dump = c10d._dump_fr_trace(includeStackTraces=stacks)  # type: ignore[attr-defined]
    entries: list[dict[str, Any]] = pickle.loads(dump).get("entries", [])
    return entries


def issued(device: Any, since: int, locate: Any = None) -> list[tuple[str, list[int], str, str]]:
    """Each collective's group, that group's ranks, what its ranks must agree on, and the line that `locate` picks
    from its stack. Sends have no common order."""
    made = dist.distributed_c10d._world.pg_group_ranks.items()  # with a number for the groups that leave this rank out
    groups = {group.group_name: sorted(ranks) for group, ranks in made if not isinstance(group, int)}
    sequence = []
    for entry in recorded(device, bool(locate)):
        group, kind = entry["process_group"][0], entry["profiling_name"].partition(":")[2].strip("_")
        if entry["time_created_ns"] >= since and not any(word in kind for word in ("send", "recv")):
            if kind.startswith(("all_gather", "all_reduce", "allreduce", "reduce_scatter", "broadcast")):
                kind += f" of {sum(map(prod, entry['input_sizes']))} {'/'.join(sorted(set(entry['input_dtypes'])))}"
            line = locate((f["filename"], f["line"], f["name"]) for f in entry.get("frames", ())) if locate else ""
            sequence += [(group, groups.get(group, []), kind, line)] * (kind != "coalesced")
    return sequence
