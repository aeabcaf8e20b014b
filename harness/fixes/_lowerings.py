"""Inductor's lowerings of the functional collectives."""

import inspect
from typing import Any

import torch

from harness.fixes._patching import Fix, Patcher, UnexpectedTorch


def _promoting_lowerings() -> dict[Any, Any]:
    from torch._inductor.lowering import lowerings

    return {
        op: lowering
        for op, lowering in lowerings.items()
        if isinstance(op, torch._ops.OpOverload)
        and op.namespace == "_c10d_functional"
        and inspect.isfunction(lowering)
        and inspect.getclosurevars(lowering).nonlocals.get("type_promotion_kind")
        and any(str(argument.type) == "int" for argument in op._schema.arguments)
    }


def _install_inductor_bools(patcher: Patcher) -> None:
    from torch._inductor.lowering import lowerings

    for op, lowering in _promoting_lowerings().items():
        if not hasattr(lowering, "__wrapped__"):
            raise UnexpectedTorch(f"torch {torch.__version__} registers its lowering of {op} in another way")
        patcher.item(lowerings, op, lowering.__wrapped__)


INDUCTOR_BOOLS = Fix(
    "inductor_bools",
    "Inductor keeps the results of bool collectives bool",
    lambda: "" if _promoting_lowerings() else "this torch gets it right",
    _install_inductor_bools,
)
