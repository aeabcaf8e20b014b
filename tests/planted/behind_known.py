"""Faults that look like known ones, and invalid calls that are turned down badly."""

import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.nn.functional as nn


def reduce_a_copy_with_the_same_strides(ctx, op, group, tensor):
    ctx.op, ctx.group, copy = op, group, tensor.clone()
    dist.all_reduce(copy, op=op, group=group)
    return copy


nn._AllReduce.forward = staticmethod(reduce_a_copy_with_the_same_strides)


def drop_strided_gradients(function):
    backward = function.backward

    def dropping(ctx, *gradients):
        *rest, last = backward(ctx, *gradients)
        return (*rest, last * all(gradient.is_contiguous() for gradient in gradients))

    function.backward = staticmethod(dropping)


drop_strided_gradients(nn._AllReduce)
drop_strided_gradients(nn._Gather)

scatter = dist.ProcessGroup.scatter


def scatter_beneath_the_fix(group, outputs, *rest):
    """`gloo_strides` hands this only contiguous tensors, so the cure alone would excuse it."""
    work = scatter(group, outputs, *rest)
    if not outputs[0].is_contiguous():
        work.wait()
        outputs[0].add_(1)
    return work


dist.ProcessGroup.scatter = torch.compiler.disable(scatter_beneath_the_fix)

GATHER = "all_gather_single" if hasattr(funcol, "all_gather_single") else "all_gather_tensor"
all_gather = getattr(funcol, GATHER)


def gather_beneath_the_fix(tensor, dim, *rest):
    """`negative_gather_dim` hands this no negative dimension, and a later step leaves `rank_order` open."""
    result = all_gather(tensor, dim, *rest)
    return result + 1 if dim < 0 and tensor.dtype == torch.int8 else result


setattr(funcol, GATHER, gather_beneath_the_fix)

all_to_all = funcol.all_to_all_single


def all_to_all_behind_permute(tensor, *rest, **keywords):
    """`permute_tensor` of a matrix is known to raise these words before either fault shows."""
    if tensor.dtype == torch.int8:
        raise RuntimeError("Split sizes doesn't match total dim 0 size")
    result = all_to_all(tensor, *rest, **keywords)
    return result + 1 if tensor.dtype == torch.uint8 else result


funcol.all_to_all_single = all_to_all_behind_permute


def turn_down(name, invalid):
    stock = getattr(dist, name)

    def call(output, input, *rest, **keywords):
        first = output[0] if isinstance(output, list) else output
        return invalid() if first.dtype != input.dtype else stock(output, input, *rest, **keywords)

    setattr(dist, name, call)


def on_rank_zero_only(otherwise):
    def invalid():
        if dist.get_rank() == 0:
            raise ValueError("the output does not fit")
        otherwise()

    return invalid


turn_down("all_gather_into_tensor", lambda: misspelt)  # noqa: F821
turn_down("all_gather", on_rank_zero_only(lambda: None))
turn_down("all_to_all_single", on_rank_zero_only(lambda: time.sleep(3600)))
