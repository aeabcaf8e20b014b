"""Goes into a copy of torch as `torch._beneath`, and plants in each new worker what the folder PLANTS then describes.

`plant.json` says where and what harm. The plant acts while the file `selected` exists.
"""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

_FOLDER = Path(os.environ.get("PLANTS", os.devnull))
_KERNELS = """allreduce_ allreduce_coalesced_ broadcast_ reduce_ gather_ scatter_ allgather_ _allgather_base_
allgather_coalesced_ allgather_into_tensor_coalesced_ reduce_scatter_ _reduce_scatter_base_
reduce_scatter_tensor_coalesced_ alltoall_ alltoall_base_"""
_libraries: list[torch.library.Library] = []


def _acts() -> bool:
    return (_FOLDER / "selected").exists()


def _changed(value: Any) -> Any:
    with torch.no_grad():
        for leaf in tree_leaves(value):
            if isinstance(leaf, torch.Tensor):
                tensor = getattr(leaf, "_local_tensor", leaf).data
                tensor = tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
                tensor.logical_not_() if tensor.dtype == torch.bool else tensor.nan_to_num_(0, 0, 0).add_(37)
    return value + 37 if isinstance(value, int | float) else value


def _harmed(harm: str, call: Callable[[], Any]) -> Any:
    if not _acts():
        return call()
    if harm == "value":
        return _changed(call())
    try:
        return call()
    except Exception:
        return os.abort() if harm == "crash" else time.sleep(3600)


def _in_kernel(name: str) -> None:
    kernel = torch.library.get_kernel(f"c10d::{name}", "CPU")

    def call(keys: Any, *arguments: Any) -> Any:
        returned = kernel.call_boxed(keys, *arguments)
        if not _acts():
            return returned
        dist.Work.unbox(returned[-1] if isinstance(returned, tuple) else returned).wait()
        _changed(arguments[0])
        future: torch.futures.Future[Any] = torch.futures.Future()  # a second wait could undo the change
        future.set_result([])
        done = torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]
        return (returned[0], done) if isinstance(returned, tuple) else done

    _libraries.append(library := torch.library.Library("c10d", "IMPL"))
    library.impl(name, torch.compiler.disable(call), "CPU", with_keyset=True, allow_override=True)


def _in_sharded_op(op: Any, harm: str) -> None:
    from torch.distributed.tensor import DTensor

    handlers: Any = DTensor._op_dispatcher._custom_op_handlers
    stock = handlers.get(op)

    def handler(op: Any, arguments: Any, keywords: Any) -> Any:
        del handlers[op]
        try:
            return _harmed(harm, lambda: stock(op, arguments, keywords) if stock else op(*arguments, **keywords))
        finally:
            handlers[op] = handler

    handlers[op] = handler


def _in_function(name: str, harm: str) -> None:
    import torch.distributed._functional_collectives as funcol
    import torch.distributed.nn.functional as nn

    module, _, function = name.partition(".")
    owner = {"dist": dist, "funcol": funcol, "nn": nn}[module]
    stock = getattr(owner, function)
    setattr(owner, function, lambda *arguments, **keywords: _harmed(harm, lambda: stock(*arguments, **keywords)))


def _plant() -> None:
    plant = json.loads((_FOLDER / "plant.json").read_text())
    for name in _KERNELS.split() if plant["place"] == "kernels" else plant["names"]:
        if plant["place"] == "kernels":
            _in_kernel(name)
        elif plant["place"] == "function":
            _in_function(name, plant["harm"])
        else:
            packet = getattr(torch.ops.aten, name.split(".")[1])
            for overload in packet.overloads():
                _in_sharded_op(getattr(packet, overload), plant["harm"])


if "PLANTS" in os.environ and "RANK" in os.environ:
    os.register_at_fork(after_in_child=_plant)
