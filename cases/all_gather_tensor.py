"""Returns all ranks' inputs, concatenated along a dimension."""

import torch

from harness import Site, collective

FUNCTIONAL = "https://github.com/pytorch/pytorch/blob/main/torch/distributed/_functional_collectives.py"


@collective(
    "funcol.all_gather_tensor",
    doc=FUNCTIONAL,
    also=[
        "funcol.all_gather_single",
        "funcol.all_gather_tensor_autograd",
        "funcol.all_gather_single_autograd",
        "torch.ops.c10d_functional.all_gather_into_tensor",
        "dist.functional_collectives.all_gather_single",
    ],
    traced=True,
    differentiable=True,
)
def functional(call: Site) -> None:
    if call.differentiated and not call.function.endswith("_autograd"):
        call.requires("funcol.all_gather_into_tensor_backward")
    x = call.input()
    # The docstring's "only gather_dim = 0" is older than the code that handles the others.
    dim = [] if call.function.startswith("torch.ops") else [call.dim()]
    # The op's shape function gives 0-d inputs a result of one element for each rank.
    call.returns(torch.cat(torch.atleast_1d(list(x.ranks)), *dim), x, *dim)
