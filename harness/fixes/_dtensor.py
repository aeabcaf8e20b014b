"""DTensor's sharding rules. Its modules are imported late, since they take seconds."""

import dataclasses
import functools
import importlib
import inspect
import re
from collections.abc import Mapping
from typing import Any

import torch

from harness.fixes._dtensor_caches import forget_choices
from harness.fixes._patching import Fix, Function, Patcher, UnexpectedTorch

_aten = torch.ops.aten
_MEAN = 1  # as ATen numbers reductions
_LOSSES = ("mse_loss", "huber_loss", "smooth_l1_loss", "soft_margin_loss", "binary_cross_entropy")


def _dtensors(module: str = "") -> Any:
    return importlib.import_module(f"torch.distributed.tensor{module}")


def _propagator() -> Any:
    return _dtensors().DTensor._op_dispatcher.sharding_propagator


def _handle(patcher: Patcher, handlers: Mapping[Any, Function]) -> None:
    """DTensor calls `handler(op, arguments, keywords)` in place of its rule and the kernel."""
    for op, handler in handlers.items():
        patcher.item(_dtensors().DTensor._op_dispatcher._custom_op_handlers, op, handler)


def _wrap_rule(patcher: Patcher, op: Any, call: Function) -> None:
    """Place the op by `call(rule, schema)`."""
    rules = _propagator().op_strategy_funcs
    patcher.both_ways(forget_choices)
    patcher.item(rules, op, functools.wraps(rules[op])(functools.partial(call, rules[op])))


def _without_decompositions() -> str:
    return "" if hasattr(_propagator(), "decomp_strategy") else "this torch derives no rules from decompositions"


def _without_rule(op: Any) -> str:
    return "" if op in _propagator().op_strategy_funcs else "this torch has another rule for it, or none"


def _with_arguments(schema: Any, arguments: tuple[Any, ...], **keywords: Any) -> Any:
    return type(schema)(schema.op, arguments, schema.kwargs_schema | keywords, schema.schema_info)


def _replicated(tensor: Any, *, but_for_batch: bool) -> Any:
    if not hasattr(tensor, "placements"):
        return tensor
    keep = but_for_batch and len(tensor) >= tensor.device_mesh.size() and len(tensor) % tensor.device_mesh.size() == 0
    return tensor.redistribute(
        placements=[p if keep and p.is_shard(0) else _dtensors().Replicate() for p in tensor.placements]
    )


def _install_mean_losses(patcher: Patcher) -> None:
    """The kernels divide by the size of a shard. Their decompositions, run on DTensors, see the whole size."""
    from torch._decomp import decomposition_table

    names = (*_LOSSES, *(f"{name}_backward" for name in _LOSSES), "binary_cross_entropy_with_logits")
    ops = [getattr(_aten, name).default for name in names]
    if lacking := [op for op in ops if op not in decomposition_table]:
        raise UnexpectedTorch(f"torch {torch.__version__} has no decomposition of {lacking[0]}")
    _handle(patcher, dict.fromkeys(ops, lambda op, given, named: decomposition_table[op](*given, **named)))


def _install_nll_mean(patcher: Patcher) -> None:
    def place(rule: Function, schema: Any) -> Any:
        if schema.args_schema[3] != _MEAN:
            return rule(schema)
        everywhere = [[_dtensors().Replicate()] * (2 + len(schema.args_strategy))]
        expand = _dtensors("._ops.utils").expand_to_full_mesh_op_strategy
        return expand(schema.args_strategy[0].mesh, schema, everywhere, input_index=2)

    for op in (_aten.nll_loss_forward.default, _aten.nll_loss2d_forward.default):
        _wrap_rule(patcher, op, place)


def _install_slice_gradient(patcher: Patcher) -> None:
    def place(rule: Function, schema: Any) -> Any:
        gradient, sizes, dim, *rest = schema.args_schema
        return rule(_with_arguments(schema, (gradient, sizes, dim % len(sizes), *rest)))

    for op in (_aten.slice_backward.default, _aten.select_backward.default):
        if not _without_rule(op):
            _wrap_rule(patcher, op, place)


def _install_logsumexp(patcher: Patcher) -> None:
    def place(rule: Function, schema: Any) -> Any:
        return rule(_with_arguments(schema, schema.args_schema, keepdim=any(schema.args_schema[2:])))

    op, rules = _aten.logsumexp.default, getattr(_propagator(), "op_single_dim_strategy_funcs", {})
    if op not in rules:
        _wrap_rule(patcher, op, place)
        return
    rule = rules[op].func
    patcher.both_ways(forget_choices)
    patcher.attribute(rules[op], "func", lambda op, given, named: rule(op, given, {"keepdim": any(given[2:])}))


def _reads_no_dims_as_all() -> str:
    infer = _dtensors("._ops._math_ops")._infer_reduction_dims
    op = [_aten.sum.dim_IntList] * ("op" in inspect.signature(infer).parameters)
    return "this torch gets it right" if infer([], 1, *op) is None else ""


def _install_no_dims(patcher: Patcher) -> None:
    def spelled_out(tensor: Any, *rest: Any) -> tuple[Any, ...]:
        return (tensor, None, *rest[1:]) if rest and rest[0] in ([], ()) else (tensor, *rest)

    def place(rule: Function, schema: Any) -> Any:
        return rule(_with_arguments(schema, spelled_out(*schema.args_schema)))

    def place_on_one_dim(rule: Function, op: Any, given: Any, named: Any) -> Any:
        return rule(op, spelled_out(*given), named)

    one_dim_rules = getattr(_propagator(), "op_single_dim_strategy_funcs", {})
    patcher.both_ways(forget_choices)
    for op in (_aten.sum.dim_IntList, _aten.mean.dim, _aten.amax.default, _aten.amin.default):
        if shared := one_dim_rules.get(op):  # other ops have the same record
            rule = functools.wraps(shared.func)(functools.partial(place_on_one_dim, shared.func))
            patcher.item(one_dim_rules, op, dataclasses.replace(shared, func=rule))
        else:
            _wrap_rule(patcher, op, place)


def _install_derived_writes(patcher: Patcher) -> None:
    """A rule that is derived from a decomposition is not told that its op is in place, and may move the tensor."""
    from torch._decomp import decomposition_table

    def out_of_place(op: Any) -> Any:
        name = op._schema.name.removeprefix("aten::")
        return getattr(_aten, name[:-1], None) if re.fullmatch(r"\w*[^_]_", name) else None

    def write(op: Any, given: Any, named: Any) -> Any:
        result = out_of_place(op)(*given, **named)
        if result.shape != given[0].shape:  # copy_ would broadcast, and cast anything
            raise RuntimeError(f"output with shape {given[0].shape} doesn't match the broadcast shape {result.shape}")
        if not torch.can_cast(result.dtype, given[0].dtype):
            raise RuntimeError(f"{op} gives {result.dtype}, which cannot be written to {given[0].dtype}")
        return given[0].copy_(result)

    rules = _propagator()
    ruled = {*rules.op_strategy_funcs, *rules.op_single_dim_strategy_funcs, *rules.op_to_rules}
    ruled |= {*_dtensors().DTensor._op_dispatcher._custom_op_handlers}
    derived = [op for op in decomposition_table if op not in ruled and hasattr(op, "tags") and out_of_place(op)]
    other_kinds = {torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded}
    _handle(patcher, {op: write for op in derived if other_kinds.isdisjoint(op.tags)})


def _install_partial_fill(patcher: Patcher) -> None:
    def fill(op: Any, given: Any, named: Any) -> Any:
        tensor, value = given
        places = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=False)
        op(tensor._local_tensor, 0 if any(at and p == _dtensors().Partial("sum") for p, at in places) else value)
        return tensor

    _handle(patcher, {_aten.fill_.Scalar: fill})


def _install_integer_parts(patcher: Patcher) -> None:
    partial = _dtensors().Partial
    divide = partial._partition_value

    def partition(placement: Any, tensor: torch.Tensor, mesh: Any, mesh_dim: int) -> Any:
        if placement.reduce_op != "sum" or tensor.is_floating_point() or tensor.is_complex():
            return divide(placement, tensor, mesh, mesh_dim)
        return torch.zeros_like(tensor) if mesh.get_local_rank(mesh_dim) else tensor

    patcher.attribute(partial, "_partition_value", partition)


def _norm_placement() -> Any:
    return getattr(_dtensors("._ops._math_ops"), "_NormPartial", None)


def _squares_in_float32() -> str:
    norm = _norm_placement()
    if not hasattr(norm, "_pre_reduce_transform") or "reduce_op" in inspect.signature(norm).parameters:
        return "this torch has another placement for norms"
    squared = norm(2)._pre_reduce_transform(torch.empty(1, dtype=torch.float16, device="meta"))
    return "this torch gets it right" if squared.dtype == torch.float32 else ""


def _install_half_norms(patcher: Patcher) -> None:
    def widened(reduce: Function, placement: Any, tensor: torch.Tensor, *rest: Any) -> Any:
        return reduce(placement, tensor.float() if tensor.dtype == torch.float16 else tensor, *rest).to(tensor.dtype)

    for name in ("_reduce_value", "_reduce_shard_value"):
        reduce = getattr(_norm_placement(), name)
        patcher.attribute(_norm_placement(), name, lambda *given, reduce=reduce: widened(reduce, *given))


def _install_same_choice(patcher: Patcher) -> None:
    strategy = type(_propagator().decomp_strategy)
    listed = strategy._get_candidate_placements
    patcher.both_ways(forget_choices)
    patcher.attribute(strategy, "_get_candidate_placements", staticmethod(lambda op: sorted(listed(op), key=repr)))


def _convolves_only_shards() -> str:
    """Older handlers take every input to be sharded by width, so a replicated one would come out wrong."""
    told = "dim_map" in inspect.signature(_dtensors("._tp_conv").tp_convolution).parameters
    return "" if told else "this torch convolves no replicated input"


def _install_convolution(patcher: Patcher) -> None:
    def convolve(handler: Function, input_at: int, op: Any, given: Any, named: Any) -> Any:
        moved = [_replicated(each, but_for_batch=at <= input_at) for at, each in enumerate(given)]
        return handler(op, tuple(moved), named)

    handlers = _dtensors().DTensor._op_dispatcher._custom_op_handlers
    inputs = {_aten.convolution.default: 0, _aten.convolution_backward.default: 1}
    _handle(patcher, {op: functools.partial(convolve, handlers[op], at) for op, at in inputs.items()})


DTENSOR_FIXES = (
    Fix(
        "dtensor_mean_losses",
        "mean losses and their gradients divide by the size of the whole tensor",
        _without_decompositions,
        _install_mean_losses,
    ),
    Fix(
        "dtensor_nll_mean",
        "a mean nll_loss weighs every sample of a sharded batch as one process does",
        lambda: _without_rule(_aten.nll_loss_forward.default),
        _install_nll_mean,
    ),
    Fix(
        "dtensor_slice_gradient",
        "the gradient of a slice or an index along a negative dimension is right",
        lambda: _without_rule(_aten.slice_backward.default),
        _install_slice_gradient,
    ),
    Fix(
        "dtensor_logsumexp",
        "logsumexp with keepdim says on which dimension it is sharded",
        lambda: _without_decompositions() and _without_rule(_aten.logsumexp.default),
        _install_logsumexp,
    ),
    Fix(
        "dtensor_derived_writes",
        "in-place ops with no rule of their own, such as index_add_, write to the tensor and not to a moved copy",
        _without_decompositions,
        _install_derived_writes,
    ),
    Fix("dtensor_no_dims", "a reduction over `dim=()` takes in every shard", _reads_no_dims_as_all, _install_no_dims),
    Fix("dtensor_partial_fill", "fill_ on a Partial sum gives the value once", str, _install_partial_fill),
    Fix("dtensor_integer_parts", "integers stay integers when they become a Partial sum", str, _install_integer_parts),
    Fix(
        "dtensor_same_choice",
        "all ranks choose the same placements for an op that has no rule of its own",
        _without_decompositions,
        _install_same_choice,
    ),
    Fix("dtensor_half_norms", "float16 norms are added up in float32", _squares_in_float32, _install_half_norms),
    Fix(
        "dtensor_convolution",
        "convolutions take operands in any placement",
        _convolves_only_shards,
        _install_convolution,
    ),
)
