"""One rank gets the reduction. Only the functional form says what the others get: zeros."""

import torch

from harness import Site, collective

DOC = "https://docs.pytorch.org/docs/stable/distributed.html#torch.distributed.reduce"
FUNCTIONAL = "https://github.com/pytorch/pytorch/blob/main/torch/distributed/_functional_collectives.py"
AUTOGRAD = "https://github.com/pytorch/pytorch/blob/main/torch/distributed/nn/functional.py"


@collective("dist.reduce", doc=DOC)
def in_place(call: Site) -> None:
    op = call.reduction()
    x, root = call.input(isolated=True), call.root()
    call.overwrite(x, [call.reduce(x.ranks) if rank == root else None for rank in range(call.size)])
    call.run(x, call.peer("dst", root), f"op={op}")


@collective("nn.reduce", doc=AUTOGRAD, differentiable=True)
def autograd(call: Site) -> None:
    op = call.reduction()
    x, root = call.input(), call.root()
    results = [call.reduce(x.ranks) if rank == root else None for rank in range(call.size)]
    call.returns(results, x, call.peer("dst", root), f"op={op}")


@collective("funcol.reduce", doc=FUNCTIONAL, traced=True, differentiable=True)
def functional(call: Site) -> None:
    op = call.reduction()
    x, root = call.input(), call.root()
    total = call.reduce(x.ranks)
    results = [total if rank == root else torch.zeros_like(total) for rank in range(call.size)]
    call.returns(results, x, call.argument("dst", [root] * call.size), op)
