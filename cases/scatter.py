"""Rank i gets the i-th tensor in the source rank's list, or the i-th chunk of its tensor."""

from harness import Site, collective

DOC = "https://docs.pytorch.org/docs/stable/distributed.html#torch.distributed.scatter"
FUNCTIONAL = "https://github.com/pytorch/pytorch/blob/main/torch/distributed/_functional_collectives.py"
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


@collective("funcol.scatter", doc=FUNCTIONAL, traced=True, differentiable=True)
def functional(call: Site) -> None:
    x, root = call.input(call.scaled()), call.root()
    call.returns(x.ranks[root].tensor_split(call.size), x, call.argument("src", [root] * call.size))
