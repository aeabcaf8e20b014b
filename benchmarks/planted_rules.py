"""The mutants in DTensor's sharding rules and redistribution, as a --preload file for torch 2.13."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from planting import acts, is_chosen
from torch.distributed.tensor import Partial, Replicate, Shard, _redistribute
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor._op_schema import OutputSharding
from torch.distributed.tensor._sharding_prop import ShardingPropagator

from harness.fixes._patching import Function

NAMES: list[str] = []
OPS: dict[str, str] = {}  # of those in a rule
aten = torch.ops.aten


def replaces(owner: Any, attribute: str) -> Callable[[Function], None]:
    """The mutant gets the original and its arguments, and gives None where it has nothing to change."""

    def plant(body: Function) -> None:
        original = getattr(owner, attribute)

        def mutant(*arguments: Any, **keywords: Any) -> Any:
            changed = body(original, *arguments, **keywords)
            return original(*arguments, **keywords) if changed is None or not acts(body.__name__) else changed

        if is_chosen(body.__name__):
            NAMES.append(body.__name__)
            setattr(owner, attribute, mutant)

    return plant


def rule(name: str, op: Any, change: Function) -> None:
    """`change` gets the call's schema and what the real rule decided."""

    def body(original: Function, propagator: Any, schema: Any) -> Any:
        return change(schema, original(propagator, schema)) if schema.op.overloadpacket is op else None

    body.__name__, OPS[name] = name, str(op)
    replaces(ShardingPropagator, "propagate_op_sharding_non_cached")(body)


def stays(name: str, op: Any, when: Function) -> None:
    """The rule leaves the operands where they are, and places the result as the first."""

    def change(schema: Any, right: Any) -> Any:
        first = schema.args_schema[0]
        if right.needs_redistribute and len(first.placements) == 1 and when(first, *schema.args_schema[1:]):
            return OutputSharding(DTensorSpec(first.mesh, first.placements, right.output_spec.tensor_meta))
        return None

    rule(name, op, change)


def claims(name: str, op: Any, true: Any, false: Any, when: Function = lambda *_: True) -> None:
    """The rule gives its result the placement `false` where it is `true`."""

    def change(schema: Any, right: Any) -> Any:
        spec = right.output_spec
        if isinstance(spec, DTensorSpec) and spec.placements == (true,) and when(*schema.args_schema):
            return replace(right, output_spec=DTensorSpec(spec.mesh, (false,), spec.tensor_meta))
        return None

    rule(name, op, change)


def on(spec: Any, placement: Any) -> bool:
    return bool(spec.placements == (placement,))


def along(spec: Any, dim: int) -> bool:
    return spec.ndim > 0 and on(spec, Shard(dim % spec.ndim))


def uneven(spec: Any) -> bool:
    return spec.placements[0].is_shard() and bool(spec.shape[spec.placements[0].dim] % spec.mesh.size())


def shards_like_the_gradient(schema: Any, right: Any) -> Any:
    gradient, y, dim, *rest = schema.args_schema
    if not (right.needs_redistribute and along(gradient, dim)):
        return None
    result, y = (DTensorSpec(y.mesh, gradient.placements, each.tensor_meta) for each in (right.output_spec, y))
    moved = replace(right.redistribute_schema, args_schema=(gradient, y, dim, *rest))
    return replace(right, output_spec=result, redistribute_schema=moved)


stays("cumsum_along_shards", aten.cumsum, lambda x, dim, *_: along(x, dim))
stays("softmax_along_shards", aten._softmax, lambda x, dim, *_: along(x, dim) and x.ndim > 1)
stays("flip_along_shards", aten.flip, lambda x, dims: any(along(x, dim) for dim in dims))
stays("tril_of_row_shards", aten.tril, lambda x, *_: along(x, -2))
stays("abs_is_linear", aten.abs, lambda x: on(x, Partial()))
rule("softmax_gradient_along_shards", aten._log_softmax_backward_data, shards_like_the_gradient)
claims("neg_keeps_max", aten.neg, Partial("min"), Partial("max"), lambda x: on(x, Partial("max")))
claims("amin_reduces_by_max", aten.amin, Partial("min"), Partial("max"))
claims("bmm_averages", aten.bmm, Partial(), Partial("avg"))
claims("uneven_sum_is_whole", aten.sum, Partial(), Replicate(), lambda x, *rest: uneven(x) and rest[1:] == (True,))
claims("embedding_gradient_is_whole", aten.embedding_dense_backward, Partial(), Replicate())


@replaces(Partial, "_reduce_shard_value")
def scattered_average_is_a_sum(original: Function, partial: Any, tensor: Any, *rest: Any) -> Any:
    return original(Partial(), tensor, *rest) if partial.reduce_op == "avg" else None


@replaces(Partial, "_partition_value")
def replica_is_not_divided(original: Function, partial: Any, tensor: Any, *rest: Any) -> Any:
    return tensor.clone() if partial.reduce_op == "sum" else None


@replaces(Shard, "_to_new_shard_dim")
def padded_all_to_all_is_reversed(original: Function, shard: Any, local: Any, mesh: Any, *rest: Any) -> Any:
    _, shape, new_dim = rest
    padded = shape[shard.dim] % mesh.size() and shape[new_dim] % mesh.size()
    return original(shard, local, mesh, *rest).flip(shard.dim) if padded else None


@replaces(Shard, "_to_replicate_tensor")
def empty_shard_shifts_gather(original: Function, shard: Any, local: Any, mesh: Any, dim: int, shape: Any) -> Any:
    last_is_empty = 1 < shape[shard.dim] <= -(-shape[shard.dim] // mesh.size(dim)) * (mesh.size(dim) - 1)
    return original(shard, local, mesh, dim, shape).roll(1, shard.dim) if last_is_empty else None


@replaces(_redistribute, "_redistribute_backward")
def partial_gradient_is_relabelled(original: Function, gradient: Any, before: Any, **keywords: Any) -> Any:
    if on(gradient, Partial()) and on(before, Replicate()):
        return gradient._local_tensor.to(keywords["out_dtype"]), original(gradient, before, **keywords)[1]
    return None
