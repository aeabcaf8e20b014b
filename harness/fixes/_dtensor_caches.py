"""DTensor remembers its choices of placements for each thread, and only that thread can forget them.

On CUDA, autograd runs the backward pass on a thread of its own. So each thread is made to forget at its next operation
on a DTensor, which looks up the dispatcher's custom handlers before it looks into any cache.
"""

import sys
import threading
from typing import Any

import torch

_HANDLERS = "_custom_op_handlers"


class _Forgotten(threading.local):
    """Python runs `__init__` again on each thread, when that first reads an attribute."""

    def __init__(self, dispatcher: Any) -> None:
        dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()
        getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", int)()
        self.attributes = dispatcher.__dict__


def _get_handlers(dispatcher: Any) -> Any:
    return dispatcher._forgotten.attributes[_HANDLERS]


def _set_handlers(dispatcher: Any, handlers: Any) -> None:
    dispatcher.__dict__[_HANDLERS] = handlers


def forget_choices() -> None:
    """On every thread. The property stays for good, since a thread may come back at any later time."""
    if package := sys.modules.get("torch.distributed.tensor"):
        dispatcher = package.DTensor._op_dispatcher
        dispatcher._forgotten = _Forgotten(dispatcher)
        if _HANDLERS not in vars(type(dispatcher)):
            setattr(type(dispatcher), _HANDLERS, property(_get_handlers, _set_handlers))
