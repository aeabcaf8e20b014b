"""One fault in each of five operations. They are planted below both eager and compiled code."""

import os
import time

import torch
import torch.distributed as dist

Group = dist.ProcessGroup


def plant(name):
    def install(fault):
        original = getattr(Group, name)
        setattr(Group, name, torch.compiler.disable(lambda *arguments: fault(original, *arguments)))

    return install


@plant("allgather")
def ranks_out_of_order(original, group, outputs, *rest):
    return original(group, [outputs[0][::-1]], *rest)


@plant("gather")
def input_overwritten(original, group, outputs, inputs, options):
    work = original(group, outputs, inputs, options)
    work.wait()
    inputs[0].data.zero_()
    return work


@plant("scatter")
def hang(original, group, outputs, *rest):
    if outputs[0].dtype == torch.float64 and group.rank() == 1:
        time.sleep(3600)
    return original(group, outputs, *rest)


@plant("reduce")
def abort(original, group, tensors, options):
    if options.reduceOp == dist.ReduceOp.MIN and group.rank() == 0:
        os.abort()
    return original(group, tensors, options)


@plant("broadcast")
def error_on_one_rank(original, group, tensors, options):
    if tensors[0].dtype == torch.int64 and group.rank() == 1:
        raise RuntimeError("<b>planted</b> \x1b refusal")
    return original(group, tensors, options)


def same_wrong_answer_in_every_mode(tensor, op, group):
    return torch.ops._c10d_functional.all_reduce_(
        tensor.clone(memory_format=torch.contiguous_format), op.replace("max", "min"), group
    )


library = torch.library.Library("_c10d_functional", "IMPL")
library.impl("all_reduce", same_wrong_answer_in_every_mode, "CPU")
