"""Helpers that program text may call. A repro script carries a copy of those it uses."""

import base64
import contextlib
import functools
import importlib
import time
import zlib
from math import inf, nan, prod  # noqa: F401  (program text spells values with these)
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol  # noqa: F401
import torch.distributed.nn.functional as nn  # noqa: F401
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import checkpoint  # noqa: F401

with contextlib.suppress(ImportError):  # from torch 2.16
    importlib.import_module("torch.distributed.functional_collectives")


def tensor(values: Any, dtype: Any, device: Any, size: Any, stride: Any = None, offset: int = 0) -> Any:
    """`values` repeat to fill a storage; `stride` and `offset` pick a view of it."""
    span = prod(size) if stride is None else offset + 2 * max(prod(size), 1)
    storage = torch.tensor(values, dtype=dtype).repeat(span // len(values) + 1)[:span]
    if stride is None:
        return storage.view(size).clone().to(device)
    return storage.clone().to(device).as_strided(size, stride, offset)


def unpack(text: str, dtype: Any, size: Any) -> Any:
    return torch.frombuffer(bytearray(zlib.decompress(base64.b64decode(text))), dtype=dtype).view(size)


@functools.cache
def subgroup(*ranks: int) -> Any:
    return dist.new_group(list(ranks))


@functools.cache
def own_part(size: int) -> Any:
    return dist.new_subgroups(size)[0]


@functools.cache
def mesh(device: Any, ranks: Any) -> Any:
    return DeviceMesh(device.type, ranks)


@torch.library.custom_op("conform::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


opaque.register_fake(torch.empty_like)


@torch.library.custom_op("conform::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x.add_(1)


def bumped(x: Any) -> Any:
    bump(x)
    return x


def arrive_late(device: Any, *tensors: Any) -> None:
    """Hold this rank back. On CUDA, hold back the stream that produces `tensors` instead."""
    if device.type != "cuda":
        return time.sleep(0.025)
    storages = [torch.empty(0, dtype=torch.uint8, device=device).set_(t.untyped_storage()) for t in tensors]
    saved = [storage.clone() for storage in storages]
    for storage in storages:
        storage.zero_()
    torch.cuda._sleep(100_000_000)
    for storage, contents in zip(storages, saved, strict=True):
        storage.copy_(contents)
    return None


def backward(pairs: Any, sources: Any) -> None:
    """Backpropagate each (output, gradient) pair. A source that nothing reaches gets zeros."""
    if pairs := [pair for pair in pairs if pair[0] is not None]:
        torch.autograd.backward([output for output, _ in pairs], [gradient for _, gradient in pairs])
    for source in sources:
        source.grad = torch.zeros_like(source) if source.grad is None else source.grad


def autograd_as_configured() -> Any:
    """The option alone reaches only a backward pass that is called from compiled code."""
    if not torch._dynamo.config.compiled_autograd:
        return contextlib.nullcontext()
    return torch._dynamo.compiled_autograd._enable(torch.compile(dynamic=False))


def misprediction(traced: Any, real: Any) -> str:
    """Empty if the shape, dtype and strides seen inside the program are those of the real tensor."""
    shape, dtype, stride = traced
    moved = [a != b and n > 1 for a, b, n in zip(stride, real.stride(), real.shape, strict=False)]
    if (tuple(shape), dtype) == (tuple(real.shape), real.dtype) and not (real.numel() and any(moved)):
        return ""
    return f"traced as {tuple(shape), dtype, stride}, really {tuple(real.shape), real.dtype, real.stride()}"


def leaves(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, (list, tuple, dict)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: v for key, item in items for k, v in leaves(f"{name}[{key!r}]", item).items()}
    return {name: value}


def mismatches(actual: Any, wanted: Any, rtol: float = 0, atol: float = 0, signed: bool = False) -> Any:
    """Marks the elements that differ. NaN equals NaN; with `signed`, -0.0 differs from 0.0."""
    if actual.is_complex():
        return mismatches(torch.view_as_real(actual), torch.view_as_real(wanted), rtol, atol, signed).any(-1)
    if actual.dtype == torch.bool:
        return actual.view(torch.uint8) != wanted.view(torch.uint8)
    if not actual.is_floating_point():
        return actual != wanted
    a, w = actual.double(), wanted.double()
    return ~torch.isclose(a, w, rtol, atol, equal_nan=True) | (signed & (a == 0) & (a.signbit() != w.signbit()))
