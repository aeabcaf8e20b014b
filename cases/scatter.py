"""Rank i gets the i-th tensor in the source rank's list."""

from harness import Site, collective

DOC = "https://docs.pytorch.org/docs/stable/distributed.html#torch.distributed.scatter"
AUTOGRAD = "https://github.com/pytorch/pytorch/blob/main/torch/distributed/nn/functional.py"


@collective("dist.scatter", doc=DOC)
def in_place(call: Site) -> None:
    root = call.root()
    xs = call.inputs([call.shape] * call.size, only=root)
    call.run(call.output(xs.ranks[root]), xs, call.peer("src", root))


@collective("nn.scatter", doc=AUTOGRAD, differentiable=True)
def autograd(call: Site) -> None:
    root = call.root()
    xs = call.inputs([call.shape] * call.size)
    call.returns(xs.ranks[root], xs, call.peer("src", root))
