"""A --preload file: the in-place pass lets an all-reduce overwrite a product that is still needed."""

import torch
from torch._inductor.fx_passes import post_grad

reinplace, c10d = post_grad.reinplace_inplaceable_ops, torch.ops._c10d_functional


def overwrites_products(*arguments):
    reinplace(*arguments)
    for node in arguments[-1].nodes:
        if node.target is c10d.all_reduce.default and node.args[0].target is torch.ops.aten.mm.default:
            node.target = c10d.all_reduce_.default


post_grad.reinplace_inplaceable_ops = overwrites_products
