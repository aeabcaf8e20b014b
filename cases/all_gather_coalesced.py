"""Several gathers in one call."""

import torch

from harness import Site, collective

DOC = "https://docs.pytorch.org/docs/stable/distributed.html#torch.distributed.all_gather"
FUNCTIONAL = "https://github.com/pytorch/pytorch/blob/main/torch/distributed/_functional_collectives.py"


@collective(
    "funcol.all_gather_into_tensor_coalesced",
    doc=FUNCTIONAL,
    also=[
        "funcol.all_gather_single_coalesced",
        "torch.ops.c10d_functional.all_gather_into_tensor_coalesced",
        "dist.functional_collectives.all_gather_single_coalesced",
    ],
    traced=True,
    differentiable=True,
)
def functional(call: Site) -> None:
    if call.differentiated:
        call.requires("funcol.all_gather_into_tensor_coalesced_backward")
    xs = call.inputs([call.shape, (3,)], unlike=True)
    call.returns_list([torch.cat(torch.atleast_1d(each)) for each in zip(*xs.ranks, strict=True)], xs)


@collective("dist.all_gather_coalesced", doc=DOC)
def in_place(call: Site) -> None:
    xs = call.inputs([call.shape, (3,)], unlike=True)
    # One inner list for each rank, as in the docstring's example.
    lists = [call.outputs(sent).name for sent in xs.ranks]
    call.run(f"[{', '.join(lists)}]", xs)
