"""Backends that treat a tensor as raw memory: its strides, its bools and its 0-d shape."""

import inspect
from typing import Any

import torch
import torch.distributed as dist

from harness.fixes._patching import Fix, Function, Patcher, tensors_in, without_gloo

_REDUCING_METHODS = [
    *("allreduce", "allreduce_coalesced", "reduce", "reduce_scatter", "_reduce_scatter_base"),
    *("reduce_scatter_single", "reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced"),
]
# Gloo's all-gathers mind strides already.
_MOVING_METHODS = ["broadcast", "scatter", "gather", "alltoall_base", "all_to_all_single"]
_REDUCING_OPS = [
    *("all_reduce", "all_reduce_", "all_reduce_coalesced", "all_reduce_coalesced_"),
    *("reduce_scatter_tensor", "reduce_scatter_tensor_coalesced"),
]


def _map_tensors(change: Function, value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_map_tensors(change, item) for item in value]
    return change(value) if isinstance(value, torch.Tensor) else value


def _is_dense(value: Any) -> bool:
    return all(tensor.layout != torch.strided or tensor.is_contiguous() for tensor in tensors_in(value))


def _dense(value: Any) -> Any:
    return _map_tensors(lambda tensor: tensor if _is_dense(tensor) else tensor.detach().contiguous(), value)


def _copy_back(targets: Any, results: Any) -> None:
    for target, result in zip(tensors_in(targets), tensors_in(results), strict=True):
        if target is not result:
            # An expanded dimension is one element, which takes one write.
            once = tuple(slice(1 if stride == 0 else None) for stride in target.stride())
            target.data[once].copy_(result[once])


def _through_dense_copies(kernel: Function, target: Any, *rest: Any, **keywords: Any) -> Any:
    """For functional ops that work in place, as Inductor calls them."""
    if _is_dense(target):
        return kernel(target, *rest, **keywords)
    copies = _dense(target)
    kernel(copies, *rest, **keywords)
    _copy_back(target, _map_tensors(torch.ops._c10d_functional.wait_tensor, copies))
    return target


def _install_gloo_strides(patcher: Patcher) -> None:
    def call(method: Function, group: Any, *arguments: Any) -> Any:
        if _is_dense(arguments):
            return method(group, *arguments)
        copies = _dense(arguments)
        work = method(group, *copies)
        if not _is_dense(arguments[0]):  # every method writes to its first argument only
            work.wait()
            _copy_back(arguments[0], copies[0])
        return work

    patcher.gloo_methods([*_REDUCING_METHODS, *_MOVING_METHODS], call)
    for name in ("all_reduce_", "all_reduce_coalesced_"):
        patcher.gloo_kernel(name, _through_dense_copies)


def _install_broadcast_layouts(patcher: Patcher) -> None:
    patcher.kernel("broadcast_", _through_dense_copies, ("CPU", "CUDA"))


def _install_gloo_bool_sum(patcher: Patcher) -> None:
    def call_method(method: Function, group: Any, *arguments: Any) -> Any:
        *tensors, options = arguments
        if tensors_in(arguments)[0].dtype == torch.bool and getattr(options, "reduceOp", None) == dist.ReduceOp.SUM:
            options = _copy_of(options)  # the caller may use them again
            options.reduceOp = dist.ReduceOp.MAX
        return method(group, *tensors, options)

    def call_kernel(kernel: Function, tensors: Any, op: Any, *rest: Any, **keywords: Any) -> Any:
        bools = isinstance(op, str) and op == "sum" and all(t.dtype == torch.bool for t in tensors_in(tensors))
        return kernel(tensors, "max" if bools else op, *rest, **keywords)

    patcher.gloo_methods(_REDUCING_METHODS, call_method)
    for name in [*_REDUCING_OPS, *(["reduce"] if hasattr(torch.ops._c10d_functional, "reduce") else [])]:
        patcher.gloo_kernel(name, call_kernel if name != "reduce" else _with_root(call_kernel))


def _copy_of(options: Any) -> Any:
    """torch's option classes cannot be pickled, so `copy.copy` fails on them."""
    copy = type(options)()
    for name, _ in inspect.getmembers(type(options), lambda member: isinstance(member, property)):
        setattr(copy, name, getattr(options, name))
    return copy


def _with_root(call: Function) -> Function:
    """The functional reduce takes its root before its op."""

    def reordered(kernel: Function, tensor: Any, root: int, op: Any, *rest: Any) -> Any:
        return call(lambda same, changed: kernel(same, root, changed, *rest), tensor, op)

    return reordered


def _install_scalar_gather(patcher: Patcher) -> None:
    def call(kernel: Function, tensors: Any, *rest: Any, **keywords: Any) -> Any:
        return kernel(_map_tensors(torch.atleast_1d, tensors), *rest, **keywords)

    for name in ("all_gather_into_tensor", "all_gather_into_tensor_coalesced"):
        patcher.kernel(name, call, ("CPU", "CUDA"))


def _install_gloo_complex(patcher: Patcher) -> None:
    def call(kernel: Function, tensor: torch.Tensor, *rest: Any, **keywords: Any) -> Any:
        adds = not isinstance(rest[0], str) or rest[0] in ("sum", "avg")
        if not (tensor.is_complex() and adds):
            return kernel(tensor, *rest, **keywords)
        # The result shares its storage with the view, and the pending work is found by storage.
        return torch.view_as_complex(kernel(torch.view_as_real(tensor), *rest, **keywords))

    for name in ("all_gather_into_tensor", "all_to_all_single", "all_reduce", "reduce_scatter_tensor"):
        patcher.gloo_kernel(name, call)


GLOO_COMPLEX = Fix(
    "gloo_complex", "compiled collectives take complex tensors on Gloo", without_gloo, _install_gloo_complex
)
GLOO_STRIDES = Fix(
    "gloo_strides",
    "Gloo is right on stepped, transposed and channels_last tensors",
    without_gloo,
    _install_gloo_strides,
)
BROADCAST_LAYOUTS = Fix(
    "broadcast_layouts", "Inductor's broadcast is right when ranks differ in layout", str, _install_broadcast_layouts
)
GLOO_BOOL_SUM = Fix("gloo_bool_sum", "a bool SUM on Gloo is a logical or", without_gloo, _install_gloo_bool_sum)
SCALAR_GATHER = Fix("scalar_gather", "functional gathers take 0-d tensors", str, _install_scalar_gather)
