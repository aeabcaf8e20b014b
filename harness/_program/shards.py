"""Splits a tensor among ranks and puts it together again, with none of DTensor's own code for either.

Workers, the judge and repro scripts share these.
"""

from math import prod
from typing import Any

import torch


def span(length: int, ranks: int, at: int) -> tuple[int, int]:
    """The start and length of a rank's shard, as torch.chunk cuts them."""
    full = -(-length // ranks)
    start = min(length, at * full)
    return start, min(full, length - start)


def placed(whole: Any, mesh: Any, *placements: Any) -> Any:
    """A DTensor whose value is `whole`. The parts of a Partial differ by rank."""
    from torch.distributed.tensor import DTensor

    local = whole
    for ranks, at, placement in zip(mesh.shape, mesh.get_coordinate(), placements, strict=True):
        if placement.is_shard():
            local = local.narrow(placement.dim, *span(local.shape[placement.dim], ranks, at))
        elif placement.is_partial():
            turn = ((torch.arange(local.numel()) + at) % ranks).view(local.shape).to(local)
            offset = {"max": -turn, "min": turn}.get(placement.reduce_op, 2 * turn + 1 - ranks)
            if local.is_floating_point():  # parts far larger than their sum would drown it in rounding
                offset = offset * (1.25 / max(1, ranks - 1)) * local.abs().nan_to_num(0, 0, 0)
            local = (local.masked_fill(turn > 0, 0) if placement.reduce_op == "sum" else local) + offset
    local = local.clone(memory_format=torch.contiguous_format)
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


@torch.no_grad()
def local_parts(values: Any) -> dict[str, Any]:
    """This rank's part of each value. Beside that of a DTensor, as `NAME as`, goes what it claims to be."""
    seen: dict[str, Any] = {}
    for name, value in values.items():
        if hasattr(value, "placements"):
            claimed = str(value.placements)
            if any(type(each).__name__.startswith("_") or "Mask" in str(each) for each in value.placements):
                # Only DTensor knows what its private placements mean.
                value = value.redistribute(placements=[torch.distributed.tensor.Replicate()] * len(value.placements))
            how = [each.dim if each.is_shard() else getattr(each, "reduce_op", "") for each in value.placements]
            sizes = tuple(value.device_mesh.shape)
            seen[f"{name} as"] = claimed, how, sizes, tuple(value.shape), str(value.dtype), value.device.type
            value = value.to_local()
        value = torch.tensor(value, dtype=torch.float64) if isinstance(value, float) else value
        seen[name] = value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value
    return seen


def wholes(everyone: Any, rank: int) -> dict[str, Any]:
    """From every rank's `local_parts`, the values as this rank has them. Parts that do not fit give the reason."""
    seen = {name: value for name, value in everyone[rank].items() if not name.endswith(" as")}
    for name in [name for name in seen if f"{name} as" in everyone[rank]]:
        claimed, how, sizes, shape, dtype, device = layout = everyone[rank][f"{name} as"]
        try:
            if any(each.get(f"{name} as") != layout for each in everyone):
                raise ValueError("the ranks disagree on its shape or placements")
            if odd := {str(each[name].dtype) for each in everyone} - {dtype}:
                raise ValueError(f"a part is {min(odd)}, not {dtype}")
            # A GPU's atomic adds let replicas differ in rounding, so there each is only held to the expected value.
            seen[name] = joined([each[name] for each in everyone], how, sizes, shape, rank, device == "cpu")
        except ValueError as misfit:
            seen[name] = f"not the {claimed} of shape {shape} that it claims to be: {misfit}"
    return seen


def joined(parts: Any, how: Any, sizes: Any, shape: Any, rank: int, exact: bool) -> Any:
    if not how:
        if parts[0].shape != shape and (parts[0].numel() or prod(shape)):
            raise ValueError(f"a part has shape {tuple(parts[0].shape)}, not {shape}")
        return parts[0].reshape(shape)
    step, inner = len(parts) // sizes[0], []
    for at in range(sizes[0]):
        own = list(shape)
        if isinstance(how[0], int):
            if not -len(shape) <= how[0] < len(shape):
                raise ValueError("it has no such dimension")
            own[how[0]] = span(shape[how[0]], sizes[0], at)[1]
        inner.append(joined(parts[at * step :][:step], how[1:], sizes[1:], tuple(own), rank % step, exact))
    if isinstance(how[0], int):
        return torch.cat(inner, how[0])
    if not how[0]:
        if exact and not all(torch.allclose(inner[0], each, 0, 0, equal_nan=True) for each in inner[1:]):
            raise ValueError("its replicas differ")
        return inner[rank // step]
    stacked = torch.stack(inner)
    if stacked.is_floating_point() or stacked.is_complex():
        stacked = stacked.to(torch.complex128 if stacked.is_complex() else torch.float64)
    if stacked.is_complex() and how[0] in ("max", "min"):
        raise ValueError("complex numbers have no order")
    reduction = {"avg": "sum", "max": "amax", "min": "amin", "product": "prod"}.get(how[0], how[0])
    reduced = getattr(stacked, reduction)(0)
    return (reduced / sizes[0] if how[0] == "avg" else reduced).to(parts[0].dtype)


def gradients(results: Any, incoming: Any, operands: Any) -> dict[str, Any]:
    """Of the operands, by name. A result that is no DTensor takes its incoming gradient whole."""
    pairs = zip(results, incoming, strict=True)
    incoming = [g.full_tensor() if hasattr(g, "placements") > hasattr(y, "placements") else g for y, g in pairs]
    found = torch.autograd.grad(results, list(operands.values()), incoming, materialize_grads=True)
    return {f"{name}.grad": each for name, each in zip(operands, found, strict=True)}
