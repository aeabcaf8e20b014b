"""Notices a step that draws random numbers. No two ways of running it would draw the same ones."""

import random
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def _torch_states() -> list[Any]:
    devices = [torch.cuda.get_rng_state().tolist()] if torch.cuda.is_initialized() else []
    return [torch.get_rng_state().tolist(), *devices]


def _other_states() -> dict[str, Any]:
    states: dict[str, Any] = {"Python's random module": random.getstate()}
    if "numpy" in sys.modules:
        _, keys, *rest = sys.modules["numpy"].random.get_state()
        states["numpy.random"] = keys.tolist(), rest
    return states


class _Draws(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.first: tuple[str, traceback.StackSummary] | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.first or torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
            return op(*args, **kwargs)
        before, result = _torch_states(), op(*args, **kwargs)
        if kwargs.get("generator") is not None or _torch_states() != before:  # attention has the tag at dropout 0 too
            self.first = str(op), traceback.extract_stack()
        return result


def first_draw(work: Callable[[], object]) -> tuple[str, traceback.StackSummary] | None:
    """What drew, and from where if that is known."""
    before = _other_states()
    with _Draws() as draws:
        work()
    others = [name for name, state in _other_states().items() if before.get(name, state) != state]
    return draws.first or ((others[0], traceback.StackSummary()) if others else None)
