"""Rank i gets the reduction of the i-th tensor in every rank's list."""

from harness import Site, collective

DOC = "https://docs.pytorch.org/docs/stable/distributed.html#torch.distributed.reduce_scatter"
AUTOGRAD = "https://github.com/pytorch/pytorch/blob/main/torch/distributed/nn/functional.py"


@collective("dist.reduce_scatter", doc=DOC)
def in_place(call: Site) -> None:
    op = call.reduction()
    xs = call.inputs([call.shape] * call.size)
    call.run(call.output([call.reduce(each) for each in zip(*xs.ranks, strict=True)]), xs, op)


@collective("nn.reduce_scatter", doc=AUTOGRAD, differentiable=True)
def autograd(call: Site) -> None:
    op = call.reduction()
    xs = call.inputs([call.shape] * call.size)
    blocks = [call.reduce(each) for each in zip(*xs.ranks, strict=True)]
    call.returns(blocks, call.output([block.detach() for block in blocks]), xs, op)
