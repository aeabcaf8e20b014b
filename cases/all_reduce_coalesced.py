"""Several all-reduces in one call."""

from harness import Site, collective

DOC = "https://docs.pytorch.org/docs/stable/distributed.html#torch.distributed.all_reduce"
FUNCTIONAL = "https://github.com/pytorch/pytorch/blob/main/torch/distributed/_functional_collectives.py"


@collective("dist.all_reduce_coalesced", doc=DOC)
def in_place(call: Site) -> None:
    op = call.reduction()
    xs = call.inputs([call.shape, (3,)], unlike=True)
    for index, each in enumerate(zip(*xs.ranks, strict=True)):
        call.overwrite(xs, call.reduce(each), index=index)
    call.run(xs, op)


@collective(
    "funcol.all_reduce_coalesced",
    doc=FUNCTIONAL,
    also=["torch.ops.c10d_functional.all_reduce_coalesced", "dist.functional_collectives.all_reduce_coalesced"],
    traced=True,
    differentiable=True,
)
def functional(call: Site) -> None:
    if call.differentiated:
        call.requires("funcol.all_reduce_coalesced_backward")
    op = call.reduction()
    xs = call.inputs([call.shape, (3,)], unlike=True)
    call.returns_list([call.reduce(each) for each in zip(*xs.ranks, strict=True)], xs, op)
