"""The inputs are reduced, and each rank gets its own block of the result."""

from harness import Site, collective

DOC = "https://docs.pytorch.org/docs/stable/distributed.html#torch.distributed.reduce_scatter_tensor"
FUNCTIONAL = "https://github.com/pytorch/pytorch/blob/main/torch/distributed/_functional_collectives.py"


@collective(
    "dist.reduce_scatter_tensor",
    doc=DOC,
    also=["dist.reduce_scatter_single", "dist._reduce_scatter_base"],
    traced=True,
)
def in_place(call: Site) -> None:
    op = call.reduction()
    stack = not call.shape or call.choose("form", ["concat", "stack"]) == "stack"
    x = call.input((call.size, *call.shape) if stack else call.scaled())
    blocks = call.reduce(x.ranks).reshape(call.size, *call.shape).unbind()
    call.run(call.output(blocks, checks=["dtype", "extra_dim", "longer"]), x, op)


@collective(
    "funcol.reduce_scatter_tensor",
    doc=FUNCTIONAL,
    also=[
        "funcol.reduce_scatter_single",
        "funcol.reduce_scatter_tensor_autograd",
        "funcol.reduce_scatter_single_autograd",
        "torch.ops.c10d_functional.reduce_scatter_tensor",
        "dist.functional_collectives.reduce_scatter_single",
    ],
    traced=True,
    differentiable=True,
)
def functional(call: Site) -> None:
    if call.differentiated and not call.function.endswith("_autograd"):
        call.requires("funcol.reduce_scatter_tensor_backward")
    op = call.reduction()
    if call.function.endswith("_autograd"):
        call.may_refuse("older autograd forms take only sums", r"Only sum reduce op is supported")
    dim = [] if call.function.startswith("torch.ops") else [call.dim()]
    x = call.input(call.scaled(*dim))
    call.returns(call.reduce(x.ranks).tensor_split(call.size, *dim), x, op, *dim)
