"""Finds the user's own line in a stack, and what each of the user's lines did."""

import hashlib
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from harness._cache import compile_caches
from harness._worker import wire

_HARNESS = Path(__file__).resolve().parent.parent
_ADAPTER = ("each_round", "observe")  # appended to a program file's text
_MOST_LINES = 20_000


@cache
def _is_users(file: str) -> bool:
    """An installed library counts, as a team's model often is one."""
    path = Path(file)
    ours = [_HARNESS / name for name in ("_worker", "_training", "_backends", "_program", "fixes")]
    if any(map(path.is_relative_to, [*ours, Path(torch.__file__).parent, compile_caches()])) or not path.is_absolute():
        return False
    installed = "site-packages" in path.parts and path.name != "typing_extensions.py"
    return installed or not any(path.is_relative_to(sysconfig.get_path(each)) for each in ("stdlib", "purelib"))


def users_line(frames: Iterable[tuple[str, int | None, str]]) -> str:
    """`file:line` of the first frame that is the user's, given each one's file, line and function."""
    own = ((file, line) for file, line, function in frames if _is_users(file) and function not in _ADAPTER)
    return next((f"{Path(file).name}:{line}" for file, line in own), "")


def innermost(stack: Iterable[traceback.FrameSummary]) -> str:
    return users_line((frame.filename, frame.lineno, frame.name) for frame in reversed(list(stack)))


def effects_by_line(work: Callable[[], object]) -> list[tuple[str, str]]:
    """Each of the user's lines as it ends, with a digest of the tensors that its function then has."""
    effects: list[tuple[str, str]] = []
    running: dict[int, int] = {}  # lines, by frame

    def step(frame: FrameType, event: str, result: Any) -> Any:
        if (line := running.pop(id(frame), None)) and len(effects) < _MOST_LINES:
            held = [*frame.f_locals.values(), result]
            effects.append((f"{Path(frame.f_code.co_filename).name}:{line}", _digest(held)))
        if event == "line":
            running[id(frame)] = frame.f_lineno
        return step

    def enter(frame: FrameType, *_: Any) -> Any:
        return step if _is_users(frame.f_code.co_filename) and frame.f_code.co_name not in _ADAPTER else None

    sys.settrace(enter)
    try:
        work()
    finally:
        sys.settrace(None)
    return effects


def _digest(values: list[Any]) -> str:
    digest = hashlib.sha256()
    for value in (each for each in tree_leaves(values) if isinstance(each, torch.Tensor)):
        digest.update(repr(getattr(value, "placements", "")).encode())
        local = getattr(value, "_local_tensor", value)
        local = local.wait() if hasattr(local, "wait") else local
        # FSDP2 frees the storage of a parameter between its uses.
        if local.layout == torch.strided and not local.is_meta and local.untyped_storage().nbytes():
            digest.update(repr(local.shape).encode() + wire.pack(local.detach(), "", ())["data"])
    return digest.hexdigest()[:16]
