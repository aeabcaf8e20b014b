"""Item j of rank i's list becomes item i of rank j's."""

from harness import Site, collective

DOC = "https://docs.pytorch.org/docs/stable/distributed.html#torch.distributed.all_to_all"
AUTOGRAD = "https://github.com/pytorch/pytorch/blob/main/torch/distributed/nn/functional.py"


@collective("dist.all_to_all", doc=DOC)
def in_place(call: Site) -> None:
    xs = call.inputs([call.shape] * call.size)
    call.run(call.outputs(xs.ranks), xs)


@collective("nn.all_to_all", doc=AUTOGRAD, differentiable=True)
def autograd(call: Site) -> None:
    xs = call.inputs([call.shape] * call.size)
    outs = call.outputs([[tensor.detach() for tensor in sent] for sent in xs.ranks])
    call.returns_list(xs.ranks, outs, xs)
