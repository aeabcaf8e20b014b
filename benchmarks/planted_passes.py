"""The mutants in Inductor's passes, scheduler and lowerings, as a --preload file for torch 2.13."""

import inspect
import operator
from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch
import torch.distributed as dist
from planting import acts, is_chosen
from torch._inductor import ir, lowering
from torch._inductor.utils import contains_collective, contains_wait
from torch._inductor.virtualized import V

from harness.fixes._patching import Function

BLAME: dict[str, str] = {}  # the pass that each is in; empty for the scheduler and the lowerings
_BUCKETING, _FX = "torch._inductor.fx_passes.bucketing", "torch._inductor.fx_passes"
c10d, aten = torch.ops._c10d_functional, torch.ops.aten


def mutant(blame: str, target: Any) -> Callable[[Function], None]:
    """Replaces a function, or the lowering of an op. The mutant gets `act` to call when it does harm, the original,
    and the arguments."""

    def plant(body: Function) -> None:
        name = body.__name__
        if not is_chosen(name):
            return
        BLAME[name] = blame

        def around(original: Function) -> Function:
            return lambda *arguments, **keywords: body(partial(acts, name), original, *arguments, **keywords)

        if not isinstance(target, str):
            lowering.lowerings[target] = around(lowering.lowerings[target])
            return
        owner, _, attribute = target.rpartition(".")
        original, changed = resolve_name(target), around(resolve_name(target))
        changed.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
        setattr(resolve_name(owner), attribute, changed)

    return plant


def calls(graph: Any, *targets: Any) -> list[Any]:
    return [node for node in graph.nodes if node.target in targets]


def needs(later: Any, earlier: Any) -> bool:
    """Of two scheduler nodes."""
    return any(each.name in earlier.get_buffer_names() for each in later.unmet_dependencies)


@mutant("bucket_all_gathers", f"{_BUCKETING}.all_gather_merge_fn_to_trace")
def gathers_of_one_shape_swap(act: Function, original: Function, inputs: Any, *rest: Any) -> Any:
    results = original(inputs, *rest)
    if len(inputs) > 2 and inputs[-1].shape == inputs[-2].shape and act():
        results[-2:] = results[-1], results[-2]
    return results


@mutant("bucket_all_gathers", f"{_BUCKETING}.all_gather_merge_fn_to_trace_custom_ops")
def mixed_gathers_lose_rank_order(
    act: Function, original: Function, inputs: Any, group: Any, size: int, *rest: Any
) -> Any:
    results = original(inputs, group, size, *rest)
    if len({each.dtype for each in results}) > 1 and size > 1 and act():
        results[-1] = torch.cat(results[-1].chunk(size)[::-1])
    return results


@mutant("bucket_reduce_scatters", f"{_BUCKETING}.bucket_reduce_scatter_by_mb")
def scatter_bucket_ignores_op(act: Function, original: Function, module: Any, *rest: Any, **keywords: Any) -> Any:
    nodes = calls(module.graph, c10d.reduce_scatter_tensor.default)
    stated = {node: node.args[1] for node in nodes}
    for node in nodes:
        node.update_arg(1, "sum")
    buckets = original(module, *rest, **keywords)
    taken = {node: stated[bucket[0]] for bucket in buckets for node in bucket}
    harms = any(stated[node] != op for node, op in taken.items()) and act()
    for node in nodes:
        node.update_arg(1, taken.get(node, stated[node]) if harms else stated[node])
    return buckets if harms else original(module, *rest, **keywords)


@mutant("bucket_reduce_scatters", f"{_BUCKETING}.reduce_scatter_merge_fn_coalesced")
def coalesced_scatter_transposes(act: Function, original: Function, inputs: Any, *rest: Any) -> Any:
    results = original(inputs, *rest)
    if results[0].dim() == 2 and min(results[0].shape) > 1 and act():
        results[0] = results[0].t().reshape(results[0].shape)
    return results


@mutant("bucket_all_reduces", f"{_BUCKETING}.all_reduce_merge_fn_to_trace")
def reduce_bucket_in_memory_order(act: Function, original: Function, inputs: Any, *rest: Any) -> Any:
    flipped = [each.dim() == 2 and not each.is_contiguous() and each.stride() == (1, len(each)) for each in inputs]
    if any(flipped) and act():
        inputs = [each.t().reshape(each.shape) if flip else each for each, flip in zip(inputs, flipped, strict=True)]
    return original(inputs, *rest)


@mutant("bucket_all_reduces", f"{_BUCKETING}.bucket_all_reduce_by_mb")
def reduce_bucket_ignores_group(act: Function, original: Function, module: Any, *rest: Any, **keywords: Any) -> Any:
    nodes = calls(module.graph, c10d.all_reduce.default)
    for first, second in zip(nodes, nodes[1:], strict=False):  # noqa: RUF007
        alike = first.args[1] == second.args[1] and first.meta["val"].dtype == second.meta["val"].dtype
        if alike and first.args[2] != second.args[2] and act():
            second.update_arg(2, first.args[2])
    return original(module, *rest, **keywords)


@mutant("dedup_reduce_scatters", f"{_FX}.fsdp.dedup_fsdp_reduce_scatter")
def dedup_takes_a_difference(act: Function, original: Function, module: Any) -> None:
    for node in calls(module.graph, aten.sub.Tensor):
        sources = [getattr(each, "args", ())[:1] for each in node.args]
        targets = {getattr(each[0], "target", None) if each else None for each in sources}
        if targets == {c10d.reduce_scatter_tensor.default} and act():
            node.target = aten.add.Tensor
    original(module)


@mutant("fuse_ddp_communication", f"{_FX}.ddp_fusion._fuse_with_coalesced_op")
def ddp_fusion_forgets_to_divide(act: Function, original: Function, *arguments: Any) -> Any:
    block = original(*arguments)
    if len(block.wait_nodes) > 1 and act():
        block.inputs[0].update_arg(1, 1)
    return block


@mutant("decompose_collectives", f"{_FX}.decomp_comms._insert_all_reduce_wait")
def gram_matrix_takes_the_max(act: Function, original: Function, *arguments: Any) -> Any:
    wait = original(*arguments)
    if act():
        wait.args[0].update_arg(1, "max")
    return wait


@mutant("reorder_for_overlap", "torch._inductor.comms.sink_waits")
def wait_sinks_past_its_reader(act: Function, original: Function, nodes: Any) -> Any:
    order = original(nodes)
    for at, (wait, reader) in enumerate(zip(order, order[1:], strict=False)):  # noqa: RUF007
        if contains_wait(wait) and needs(reader, wait) and not reader.is_extern() and act():
            return [*order[:at], reader, wait, *order[at + 2 :]]
    return order


@mutant("reorder_for_overlap", "torch._inductor.comms.raise_comms")
def one_rank_raises_further(act: Function, original: Function, nodes: Any) -> Any:
    order = original(nodes)
    for at, (first, second) in enumerate(zip(order, order[1:], strict=False)):  # noqa: RUF007
        if contains_collective(first) and contains_collective(second) and dist.get_rank() == 1 and act():
            return [*order[:at], second, first, *order[at + 2 :]]
    return order


@mutant("reorder_for_peak_memory", "torch._inductor.memory.reorder_for_peak_memory")
def reader_moves_past_a_reduction(act: Function, original: Function, *arguments: Any) -> Any:
    """It drops the order between a reader of a buffer and the collective that then overwrites it."""
    order = original(*arguments)
    for at, reader in enumerate(order[:-2]):
        writer, wait = order[at + 1 : at + 3]
        if contains_collective(writer) and contains_wait(wait) and isinstance(reader.node, ir.ExternKernelOut):
            overwritten = {name for output in writer.get_outputs() for name in output.get_mutations()}
            if overwritten & {each.name for each in reader.read_writes.reads} and act():
                return [*order[:at], writer, wait, reader, *order[at + 3 :]]
    return order


@mutant("inplace_collectives", f"{_FX}.post_grad.reinplace_inplaceable_ops")
def reduces_in_a_live_buffer(act: Function, original: Function, updater: Any, graph: Any) -> None:
    original(updater, graph)
    for node in calls(graph, c10d.all_reduce.default):
        if node.args[0].target is aten.mm.default and act():
            node.target = c10d.all_reduce_.default


@mutant("buffer_reuse", "torch._inductor.codegen.wrapper.ReuseLine.codegen")
def reuse_clears_a_scatters_result(act: Function, original: Function, line: Any, code: Any) -> None:
    """As if the buffer were handed on while its collective could still write to it."""
    original(line, code)
    if getattr(line.node, "op_overload", None) is c10d.reduce_scatter_tensor.default and act():
        outputs = [name for name in V.graph.get_output_names() if name < line.reused_as.get_name()]
        code.writelines([f"if {name!r} in locals(): {name}.zero_()" for name in outputs[:1]])


@mutant("memory_budget", "torch._functorch.partitioners.choose_saved_values_set")
def recomputed_gather_keeps_one_shard(
    act: Function, original: Function, graph: Any, info: Any, memory_budget: float = 1
) -> Any:
    for node in calls(graph, c10d.reduce_scatter_tensor.default) if memory_budget < 1 else ():
        if node.meta.get("partitioner_tag") == "is_backward" and act():
            node.update_arg(1, "max")
    return original(graph, info, memory_budget)


@mutant("compiled_p2p", c10d.batch_p2p_ops.default)
def batch_sends_a_stale_copy(act: Function, original: Function, ops: Any, peers: Any, tags: Any, *rest: Any) -> Any:
    tensors, group = rest
    if act():
        tensors = [lowering.zeros_like(each) if op == "isend" else each for op, each in zip(ops, tensors, strict=True)]
    return original(ops, peers, tags, tensors, group)


@mutant("", c10d.broadcast.default)
def broadcast_overwrites_a_view(act: Function, original: Function, tensor: Any, *rest: Any) -> Any:
    if isinstance(tensor.data, ir.BaseView) and act():
        return lowering.lowerings[c10d.broadcast_.default](tensor, *rest)
    return original(tensor, *rest)


@mutant("", c10d.all_reduce_coalesced.default)
def coalesced_reduce_averages_nothing(act: Function, original: Function, tensors: Any, op: str, group: Any) -> Any:
    return original(tensors, "sum" if op in ("avg", "min") and act() else op, group)


@mutant("", c10d.wait_tensor.default)
def second_result_is_not_waited_for(act: Function, original: Function, tensor: Any) -> Any:
    source: Any = V.graph.current_node.args[0]
    second = source.target is operator.getitem and source.args[1] == 1
    gathers = second and source.args[0].target is c10d.all_gather_into_tensor_coalesced.default
    waited = original(tensor)
    return lowering.empty_like(tensor) if gathers and act() else waited


@mutant("", "torch._inductor.scheduler.Scheduler.dead_node_elimination")
def one_rank_drops_an_unused_exchange(act: Function, original: Function, scheduler: Any) -> None:
    original(scheduler)
    for node in list(scheduler.nodes) if dist.get_rank() == 0 else ():
        if getattr(node.node, "op_overload", None) is c10d.all_to_all_single.default:
            users = [user.node for output in node.get_outputs() for user in output.users if not user.is_weak]
            waits = [user for user in users if user in scheduler.nodes and contains_wait(user)]
            later = [user for wait in waits for out in wait.get_outputs() for user in out.users if not user.is_weak]
            if waits == users and not later and act():
                scheduler.nodes = [each for each in scheduler.nodes if each not in (node, *waits)]
