"""Rank m's tensor goes to rank `src_dst[m]`."""

from harness import Site, collective

FUNCTIONAL = "https://github.com/pytorch/pytorch/blob/main/torch/distributed/_functional_collectives.py"


@collective("funcol.permute_tensor", doc=FUNCTIONAL, also=["dist.functional_collectives.permute_tensor"], traced=True)
def functional(call: Site) -> None:
    ranks = range(call.size)
    orders = {
        "rotate": [(rank + 1) % call.size for rank in ranks],
        "reverse": list(reversed(ranks)),
        "identity": list(ranks),
    }
    src_dst = orders[call.choose("order", list(orders))]
    x = call.input()
    call.returns([x.ranks[src_dst.index(rank)] for rank in ranks], x, src_dst)
