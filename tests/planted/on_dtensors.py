"""A --preload file with faults in DTensor, each in an op of its own."""

import functools
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch._decomp import decomposition_table
from torch.distributed.tensor import DTensor, Replicate

aten = torch.ops.aten


def handles(op):
    def plant(body):
        handler = functools.wraps(body)(lambda _, arguments, keywords: body(*arguments))
        DTensor._op_dispatcher._custom_op_handlers[op] = handler

    return plant


def like(x, local, placements=None):
    spec = type(x._spec)(x.device_mesh, placements or x.placements, x._spec.tensor_meta._replace(dtype=local.dtype))
    return DTensor(local, spec, requires_grad=False)


@handles(aten.tanh.default)
def takes_a_partial_as_it_is(x):
    return like(x, x._local_tensor.tanh())


@handles(aten.cosh.default)
def replicas_differ_in_the_last_bit(x):
    right = x._local_tensor.cosh()
    return like(x, right.nextafter(right * 2) if dist.get_rank() else right)


@handles(aten.atan.default)
def calls_shards_replicas(x):
    return like(x, x._local_tensor.atan(), (Replicate(),))


@handles(aten.asinh.default)
def widens(x):
    return like(x, x._local_tensor.asinh().double())


@handles(aten.erf.default)
def overwrites_its_operand(x):
    return like(x, x._local_tensor.erf_().clone())


@handles(aten.sigmoid_backward.default)
def doubles_the_gradient(gradient, y):
    return gradient * y * (1 - y) * 2


@handles(aten.exp2.default)
def is_slightly_off(x):
    return like(x, x._local_tensor.exp2() * 1.0001)


@handles(aten.sinc.default)
def is_wrong_when_traced(x):
    return like(x, x._local_tensor.sinc() + (type(x._local_tensor) is not torch.Tensor))


@handles(aten.trunc.default)
def raises_as_if_it_had_no_rule(x):
    raise NotImplementedError("trunc does not have a kernel for this sharding")


@handles(aten.frac.default)
def dies(x):
    os.abort()


@handles(aten.ceil.default)
def plans_for_ever(x):
    while True:
        like(x, x._local_tensor)


@handles(aten.floor.default)
def plans_long_and_wrongly(x):
    return [like(x, x._local_tensor.round()) for _ in range(1000)][-1]


@handles(aten.fill_.Scalar)
def fills_shards_by_rank(x, value):
    x._local_tensor.fill_(value + dist.get_rank())
    return x


log1p = torch.log1p
torch.log1p = lambda x: log1p(x) + 1  # no fault of DTensor's
expm1, sinh = torch.expm1, torch.sinh
torch.expm1 = lambda x: expm1(x) + 1
torch.sinh = lambda x: sinh(x) if isinstance(x, DTensor) else x.view(7)


@handles(aten.expm1.default)
def raises_where_plain_tensors_are_wrong(x):
    raise RuntimeError("this rule lost count of its operands")


@handles(aten.sinh.default)
def is_wrong_where_plain_tensors_raise(x):
    return like(x, x._local_tensor.sinh() + 1)


erfc = torch.erfc


def dies_on_plain_tensors_once(x):
    marker = Path(os.environ["DIED_ONCE"])
    if not isinstance(x, DTensor) and dist.get_rank() == 0 and not marker.exists():
        marker.touch()
        os.abort()
    return erfc(x)


torch.erfc = dies_on_plain_tensors_once
handles(aten.erfc.default)(lambda x: x._local_tensor.view(7))
huber_loss = decomposition_table[aten.huber_loss.default]


def lies_behind_a_known_fault(x, *rest):
    """In the step that a known entry covers, and still there with that entry's fix."""
    return huber_loss(x, *rest) * (2 if isinstance(x, DTensor) else 1)


decomposition_table[aten.huber_loss.default] = lies_behind_a_known_fault
