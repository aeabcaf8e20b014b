"""Applies and reverts the fixes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.compiler.config

from harness.fixes._arguments import (
    COALESCED_INPUT_LIST,
    NEGATIVE_GATHER_DIM,
    NESTED_RANKS,
    PERMUTE_ANY_SHAPE,
    PERMUTE_GROUP_NAME,
    XLA_REDUCE_OPS,
)
from harness.fixes._autograd import NN_BROADCAST_ROOT, NN_GRADIENTS, NN_OUTPUTS
from harness.fixes._dtensor import DTENSOR_FIXES
from harness.fixes._lowerings import INDUCTOR_BOOLS
from harness.fixes._members import GLOO_UNLIKE_GATHERS
from harness.fixes._memory import BROADCAST_LAYOUTS, GLOO_BOOL_SUM, GLOO_COMPLEX, GLOO_STRIDES, SCALAR_GATHER
from harness.fixes._outputs import CHECKED_OUTPUTS
from harness.fixes._patching import Patcher, UnexpectedTorch
from harness.fixes._pending import PENDING_INPUT_GRADIENTS
from harness.fixes._stacked import GLOO_STACKED, STACKED_GATHER, STACKED_REDUCE_SCATTER

_FIXES = {
    fix.name: fix
    for fix in (
        GLOO_COMPLEX,  # first, so that it sees 0-d tensors after scalar_gather has lifted them
        *(STACKED_GATHER, STACKED_REDUCE_SCATTER, CHECKED_OUTPUTS, SCALAR_GATHER, NEGATIVE_GATHER_DIM),
        *(PERMUTE_ANY_SHAPE, PERMUTE_GROUP_NAME, COALESCED_INPUT_LIST, NESTED_RANKS),
        *(BROADCAST_LAYOUTS, INDUCTOR_BOOLS, NN_OUTPUTS, NN_GRADIENTS, NN_BROADCAST_ROOT),
        *(GLOO_STACKED, GLOO_STRIDES, GLOO_BOOL_SUM, GLOO_UNLIKE_GATHERS, XLA_REDUCE_OPS),
        *DTENSOR_FIXES,
        PENDING_INPUT_GRADIENTS,
    )
}
_active: dict[str, Patcher] = {}  # in the order applied


@dataclass(frozen=True)
class Report:
    """Of the fixes asked for, those now in force, and the reason for each of the others."""

    applied: tuple[str, ...]
    skipped: Mapping[str, str]


def available() -> dict[str, str]:
    """What each fix does, by name."""
    return {name: fix.summary for name, fix in _FIXES.items()}


def apply(*names: str) -> Report:
    """Apply the named fixes, or all of them. Calling it again changes nothing. Call it on every rank.

    It resets torch.compile, since graphs compiled earlier would keep the faults. If it raises
    UnexpectedTorch, it has applied nothing.
    """
    if unknown := [name for name in names if name not in _FIXES]:
        raise ValueError(f"no fix is called {unknown[0]!r}; choose from {', '.join(_FIXES)}")
    wanted = [name for name in _FIXES if name in names or not names]
    skipped = {name: why for name in wanted if name not in _active and (why := _FIXES[name].unneeded())}
    missing = [name for name in wanted if name not in _active and name not in skipped]
    before = len(_active)
    for name in missing:
        patcher = _active[name] = Patcher()
        try:
            _FIXES[name].install(patcher)
            _tag_caches(patcher, name)
        except UnexpectedTorch as error:
            _revert_to(before)
            raise UnexpectedTorch(f"cannot apply {name}: {error}; name the other fixes to go without it") from None
        except BaseException:
            _revert_to(before)
            raise
    if missing:
        torch.compiler.reset()
    return Report(tuple(name for name in wanted if name in _active), skipped)


def revert() -> None:
    """Undo every fix."""
    _revert_to(0)


@contextmanager
def applied(*names: str) -> Iterator[Report]:
    """Apply fixes for a block. Those that were in force before it stay."""
    before = len(_active)
    try:
        yield apply(*names)
    finally:
        _revert_to(before)


def _tag_caches(patcher: Patcher, name: str) -> None:
    """Inductor and AOTAutograd key their disk caches on this tag, so stock and fixed graphs never mix."""
    config: Any = torch.compiler.config
    tag = f"{config.cache_key_tag}+{name}"
    patcher.attribute(config, "cache_key_tag", tag)
    # From torch 2.12 an option that is set holds for one thread, and the others read its default.
    patcher.attribute(config._config["cache_key_tag"], "default", tag)


def _revert_to(count: int) -> None:
    if len(_active) > count:
        while len(_active) > count:
            _active.popitem()[1].undo()
        torch.compiler.reset()
