"""Several reduce-scatters in one call."""

from harness import Site, collective

FUNCTIONAL = "https://github.com/pytorch/pytorch/blob/main/torch/distributed/_functional_collectives.py"


@collective(
    "funcol.reduce_scatter_tensor_coalesced",
    doc=FUNCTIONAL,
    also=[
        "funcol.reduce_scatter_single_coalesced",
        "torch.ops.c10d_functional.reduce_scatter_tensor_coalesced",
        "dist.functional_collectives.reduce_scatter_single_coalesced",
    ],
    traced=True,
    differentiable=True,
)
def functional(call: Site) -> None:
    if call.differentiated:
        call.requires("funcol.reduce_scatter_tensor_coalesced_backward")
    op = call.reduction()
    takes_dims = not call.function.startswith("torch.ops")
    dims = [call.dim() if takes_dims else 0, 0]
    xs = call.inputs([call.scaled(dims[0]), (call.size,)], unlike=True)
    totals = [call.reduce(each) for each in zip(*xs.ranks, strict=True)]
    blocks = [total.tensor_split(call.size, dim) for total, dim in zip(totals, dims, strict=True)]
    call.returns_list(blocks, xs, op, *([dims] if takes_dims else []))
