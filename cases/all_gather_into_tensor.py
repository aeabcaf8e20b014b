"""Every rank gets all ranks' inputs in one tensor, concatenated or stacked."""

import torch

from harness import Site, collective

DOC = "https://docs.pytorch.org/docs/stable/distributed.html#torch.distributed.all_gather_into_tensor"


@collective(
    "dist.all_gather_into_tensor",
    doc=DOC,
    also=["dist.all_gather_single", "dist._all_gather_base"],
    traced=True,
)
def in_place(call: Site) -> None:
    x = call.input()
    stack = not call.shape or call.choose("form", ["concat", "stack"]) == "stack"
    gathered = torch.stack(list(x.ranks)) if stack else torch.cat(list(x.ranks))
    call.run(call.output(gathered, checks=["dtype", "extra_dim", "longer"]), x)
