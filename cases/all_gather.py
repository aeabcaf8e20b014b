"""Every rank gets all ranks' inputs as a list."""

import torch

from harness import Site, collective

DOC = "https://docs.pytorch.org/docs/stable/distributed.html#torch.distributed.all_gather"
AUTOGRAD = "https://github.com/pytorch/pytorch/blob/main/torch/distributed/nn/functional.py"


@collective("dist.all_gather", doc=DOC, traced=True)
def in_place(call: Site) -> None:
    shapes = [call.shape] * call.size
    if call.shape and call.size > 1 and call.choose("sizes", ["even", "uneven"]) == "uneven":
        shapes = [(call.shape[0] + rank, *call.shape[1:]) for rank in range(call.size)]
        call.may_refuse("uneven list gathers", r"variable size all_gather|invalid tensor size at index", untraced=True)
    x = call.input(shapes)
    call.run(call.outputs(x.ranks, checks=["dtype", "extra_dim"] if len(set(shapes)) == 1 else []), x)


@collective("nn.all_gather", doc=AUTOGRAD, differentiable=True)
def autograd(call: Site) -> None:
    x = call.input()
    call.returns_list(x.ranks, x)


@collective("nn._all_gather_base", doc=AUTOGRAD, differentiable=True)
def autograd_into_tensor(call: Site) -> None:
    if not call.shape:
        call.skip("0-d tensors cannot be concatenated")
    call.may_refuse("its backward is written for NCCL only", r"Backend not supported!")
    x = call.input()
    gathered = torch.cat(list(x.ranks))
    call.returns(gathered, call.output(gathered.detach()), x)
