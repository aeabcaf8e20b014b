"""Reads what a user's program did, as named tensors and plain values. A repro script carries a copy."""

import collections.abc
import enum
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

__all__ = ["defined_memory", "effects", "flatten"]


def defined_memory(make: Callable[[], Any]) -> Any:
    """Call `make` with torch.empty filled, so that what a program leaves unwritten is equal in every mode."""
    before = torch.are_deterministic_algorithms_enabled()
    if not before:
        torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        return make()
    finally:
        if not before and torch.is_deterministic_algorithms_warn_only_enabled():
            torch.use_deterministic_algorithms(False)


def members(value: Any) -> Any:
    """What a container or an object holds, by the suffix that reaches it. None for anything else."""
    if isinstance(value, collections.abc.Mapping):
        return {f"[{key!r}]": item for key, item in value.items()}
    if isinstance(value, (set, frozenset)):
        value = sorted(value, key=repr)
    if isinstance(value, (list, tuple, collections.deque)) or getattr(value, "is_nested", None) is True:
        return {f"[{at}]": item for at, item in enumerate(value)}
    if isinstance(value, torch.nn.Module):
        return {f".{key}": item for key, item in (*value.named_parameters(), *value.named_buffers())}
    package = type(value).__module__.partition(".")[0]
    library = package in ("torch", "numpy", *sys.stdlib_module_names) and not hasattr(value, "__dataclass_fields__")
    if isinstance(value, (torch.Tensor, enum.Enum)) or (library and not isinstance(value, types.SimpleNamespace)):
        return None
    slots = [
        key for cls in type(value).__mro__ for key, v in vars(cls).items() if type(v).__name__ == "member_descriptor"
    ]
    keys = [*getattr(value, "__dict__", ()), *slots]
    return {f".{key}": getattr(value, key) for key in keys if hasattr(value, key)} or None


def has_value(value: Any) -> bool:
    return any("__eq__" in vars(cls) for cls in type(value).__mro__[:-1])


def walk(name: str, value: Any, within: Any = ()) -> dict[str, Any]:
    if id(value) in within:
        return {name: "a cycle"}
    if (held := members(value)) is None:
        return {name: value}
    inside = (*within, id(value))
    return {k: v for key, item in held.items() for k, v in walk(name + key, item, inside).items()} or {name: ()}


def flatten(name: str, value: Any) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, leaf in walk(name, value).items():
        if hasattr(leaf, "placements") and hasattr(leaf, "to_local"):
            mesh = leaf.device_mesh.mesh.tolist()
            flat[f"{key}'s distribution"] = f"shape {tuple(leaf.shape)} as {tuple(leaf.placements)} over {mesh}"
            leaf = leaf.to_local()
        if type(leaf).__module__ == "numpy" and hasattr(leaf, "dtype"):
            leaf = torch.tensor(leaf.copy()) if leaf.dtype.kind in "biufc" else leaf.tolist()
        if isinstance(leaf, torch.Tensor):
            dense = (
                leaf.dequantize() if leaf.is_quantized else leaf.to_dense() if leaf.layout != torch.strided else leaf
            )
            flat[key] = f"{leaf.dtype} {tuple(leaf.shape)} on meta" if leaf.is_meta else dense
        elif isinstance(leaf, (float, complex)):
            flat[f"{key} (a number)"] = torch.tensor(leaf, dtype=getattr(torch, "cdouble" if leaf.imag else "double"))
        elif leaf is None or isinstance(leaf, (enum.Enum, torch.dtype)) or has_value(leaf):
            flat[key] = leaf
        else:
            flat[key] = f"<opaque {type(leaf).__name__}>"
    return flat


def effects(result: Any, arguments: Any) -> dict[str, Any]:
    """Backpropagate a fixed ramp from every result. Gives the results, the arguments' tensors and their gradients."""

    def tensors() -> dict[str, Any]:
        return {name: v for name, v in walk("argument", arguments).items() if isinstance(v, torch.Tensor)}

    seen = flatten("result", result)
    live = [value for value in seen.values() if isinstance(value, torch.Tensor) and value.requires_grad]
    if live and any(value.requires_grad for value in tensors().values()):
        ramps = [(torch.arange(r.numel(), device=r.device) % 3 + 1).view(r.shape).to(r.dtype) for r in live]
        torch.autograd.backward(live, ramps)
    # Looked up anew: FSDP2 shows other parameters between its forward and backward passes than after them.
    for name, value in tensors().items():
        seen |= flatten(name, value)
        if value.requires_grad and value.is_leaf:
            seen |= flatten(f"{name}.grad", value.grad)
    return seen
