"""Every rank gets the source rank's tensor."""

from harness import Site, collective

DOC = "https://docs.pytorch.org/docs/stable/distributed.html#torch.distributed.broadcast"
FUNCTIONAL = "https://github.com/pytorch/pytorch/blob/main/torch/distributed/_functional_collectives.py"
AUTOGRAD = "https://github.com/pytorch/pytorch/blob/main/torch/distributed/nn/functional.py"


@collective("dist.broadcast", doc=DOC)
def in_place(call: Site) -> None:
    x, root = call.input(), call.root()
    call.overwrite(x, x.ranks[root])
    call.run(x, call.peer("src", root))


@collective(
    "funcol.broadcast",
    doc=FUNCTIONAL,
    also=["torch.ops.c10d_functional.broadcast", "dist.functional_collectives.broadcast"],
    traced=True,
    differentiable=True,
)
def functional(call: Site) -> None:
    if call.differentiated:
        call.requires("funcol.broadcast_backward")
    x, root = call.input(), call.root()
    # Here `src` counts within the group, in every mode and release.
    call.returns(x.ranks[root], x, call.argument("src", [root] * call.size))


@collective("nn.broadcast", doc=AUTOGRAD, differentiable=True)
def autograd(call: Site) -> None:
    x, root = call.input(), call.root()
    call.returns(x.ranks[root], x, call.peer("src", root))
