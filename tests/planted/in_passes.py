"""A --preload file with faults in Inductor's passes."""

import torch
import torch.distributed as dist
from torch._inductor import comms, config, lowering
from torch._inductor.codegen.cpp import CppVecKernel
from torch._inductor.fx_passes import bucketing, decomp_comms, fsdp
from torch._inductor.utils import contains_collective
from torch._inductor.virtualized import V, ops

merge, dedup, raise_comms = bucketing.all_gather_merge_fn_to_trace, fsdp.dedup_fsdp_reduce_scatter, comms.raise_comms


def reversed_results(inputs, *rest):
    results = merge(inputs, *rest)
    return results[::-1] if inputs[0].shape == inputs[-1].shape else results


def dedup_then_max(module):
    """It acts in every graph that the known fault with `alpha` covers."""
    dedup(module)
    for node in module.graph.nodes:
        if node.target is torch.ops._c10d_functional.reduce_scatter_tensor.default:
            node.update_arg(1, "max")


def all_in_the_first_group(module, *rest, **keywords):
    calls = module.graph.find_nodes(op="call_function", target=torch.ops._c10d_functional.all_reduce.default)
    for call in calls:
        call.update_arg(2, calls[0].args[2])
    return find_buckets(module, *rest, **keywords)


def gram_takes_the_max(*arguments):
    """Every graph that provokes it differs by rank, and the cure of that known fault takes the pattern apart."""
    wait = insert_all_reduce(*arguments)
    wait.args[0].update_arg(1, "max")
    return wait


def one_rank_swaps(nodes):
    """Only calls in different groups, whose values stay right."""
    order = raise_comms(nodes)
    groups = {each.node.constant_args[-1] for each in order[:2] if contains_collective(each)}
    return [*order[1::-1], *order[2:]] if dist.get_rank() and len(groups) > 1 else order


def sinks_and_takes_the_max(nodes):
    """Only float64, and whether or not kernels are fused. On int8 it raises in the words of a known fault."""
    for each in filter(contains_collective, nodes):
        if each.node.inputs[0].get_dtype() == torch.int8:
            raise UnboundLocalError("cannot access local variable 'buf0'")
        if each.node.inputs[0].get_dtype() == torch.float64:
            each.node.constant_args = ["max" if value == "sum" else value for value in each.node.constant_args]
    return sink_waits(nodes)


def is_dynamic(graph):
    return any(isinstance(node.meta.get("val"), torch.SymInt) for node in graph.nodes)


def a_new_pass(graph):
    """As a maintainer's own would be, it is switched on by an option that passes.toml lacks."""
    if config.fallback_by_default:  # the words of a known fault of the DDP fusion
        raise RuntimeError("expected m1 and m2 to have the same dtype")
    if config.bucket_reduce_scatters_fx != "none" and "auto_functionalized" in str(graph) and is_dynamic(graph):
        raise AssertionError  # as bare as that of a known fault of bucketing
    for node in graph.nodes if config.b2b_gemm_pass else ():
        if node.target is torch.ops._c10d_functional.all_reduce.default:
            node.update_arg(1, "min")


def unwritten_broadcast(tensor, *rest):
    lower_broadcast(tensor, *rest)
    return lowering.empty_like(tensor)


def sends_zeros(kinds, peers, tags, tensors, group):
    sent = [lowering.zeros_like(each) if kind == "isend" else each for kind, each in zip(kinds, tensors, strict=True)]
    return lower_batch(kinds, peers, tags, sent, group)


def stores_twice_as_much(kernel, name, index, value, *rest, **keywords):
    """Only vector kernels that store int32."""
    if V.graph.get_dtype(name) == torch.int32:
        value = ops.add(value, value).value
    return vector_store(kernel, name, index, value, *rest, **keywords)


broadcast = torch.ops._c10d_functional.broadcast.default
lower_broadcast, lowering.lowerings[broadcast] = lowering.lowerings[broadcast], unwritten_broadcast
if packet := getattr(torch.ops._c10d_functional, "batch_p2p_ops", None):
    lower_batch, lowering.lowerings[packet.default] = lowering.lowerings[packet.default], sends_zeros
vector_store, CppVecKernel.store = CppVecKernel.store, stores_twice_as_much
bucketing.all_gather_merge_fn_to_trace = reversed_results
find_buckets, bucketing.bucket_all_reduce_by_mb = bucketing.bucket_all_reduce_by_mb, all_in_the_first_group
insert_all_reduce, decomp_comms._insert_all_reduce_wait = decomp_comms._insert_all_reduce_wait, gram_takes_the_max
fsdp.dedup_fsdp_reduce_scatter = dedup_then_max
comms.raise_comms = one_rank_swaps
sink_waits, comms.sink_waits_iterative = comms.sink_waits_iterative, sinks_and_takes_the_max
config.post_grad_custom_post_pass = a_new_pass
