"""Every rank gets the reduction of all ranks' inputs."""

from harness import Site, collective

DOC = "https://docs.pytorch.org/docs/stable/distributed.html#torch.distributed.all_reduce"
FUNCTIONAL = "https://github.com/pytorch/pytorch/blob/main/torch/distributed/_functional_collectives.py"
AUTOGRAD = "https://github.com/pytorch/pytorch/blob/main/torch/distributed/nn/functional.py"


@collective("dist.all_reduce", doc=DOC, traced=True)
def in_place(call: Site) -> None:
    op = call.reduction()
    x = call.input()
    call.overwrite(x, call.reduce(x.ranks))
    call.run(x, op)


@collective(
    "funcol.all_reduce",
    doc=FUNCTIONAL,
    also=["torch.ops.c10d_functional.all_reduce", "dist.functional_collectives.all_reduce"],
    traced=True,
    differentiable=True,
    typical=True,
)
def functional(call: Site) -> None:
    if call.differentiated:
        call.requires("funcol.all_reduce_backward")
    op = call.reduction()
    x = call.input()
    call.returns(call.reduce(x.ranks), x, op)


@collective("nn.all_reduce", doc=AUTOGRAD, differentiable=True)
def autograd(call: Site) -> None:
    op = call.reduction()
    x = call.input()
    call.returns(call.reduce(x.ranks), x, op)
