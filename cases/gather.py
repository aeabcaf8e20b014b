"""One rank gets all ranks' inputs, as a list or in one tensor."""

import torch

from harness import Site, collective

DOC = "https://docs.pytorch.org/docs/stable/distributed.html#torch.distributed.gather"
FUNCTIONAL = "https://github.com/pytorch/pytorch/blob/main/torch/distributed/_functional_collectives.py"
AUTOGRAD = "https://github.com/pytorch/pytorch/blob/main/torch/distributed/nn/functional.py"


@collective("dist.gather", doc=DOC)
def in_place(call: Site) -> None:
    x, root = call.input(), call.root()
    call.run(x, call.outputs(x.ranks, only=root), call.peer("dst", root))


@collective("nn.gather", doc=AUTOGRAD, differentiable=True)
def autograd(call: Site) -> None:
    x, root = call.input(), call.root()
    results = [[sent if rank == root else None for rank in range(call.size)] for sent in x.ranks]
    call.returns_list(results, x, call.peer("dst", root))


@collective("dist.gather_into_tensor", doc=DOC + "_single", also=["dist.gather_single"])
def into_tensor(call: Site) -> None:
    x, root = call.input(), call.root()
    stack = not call.shape or call.choose("form", ["concat", "stack"]) == "stack"
    gathered = torch.stack(list(x.ranks)) if stack else torch.cat(list(x.ranks))
    outs = call.outputs([gathered], only=root)
    call.run(x, f"{outs} and {outs}[0]", call.peer("dst", root))


@collective("funcol.gather", doc=FUNCTIONAL, traced=True, differentiable=True)
def functional(call: Site) -> None:
    if not call.shape:
        call.skip("0-d tensors cannot be concatenated")
    x, root = call.input(), call.root()
    gathered = torch.cat(list(x.ranks))
    results = [gathered if rank == root else torch.zeros_like(gathered) for rank in range(call.size)]
    call.returns(results, x, call.argument("dst", [root] * call.size))
