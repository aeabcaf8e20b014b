"""A barrier returns on every rank and changes no tensor. That it waits is not checked."""

from harness import Site, collective

DOC = "https://docs.pytorch.org/docs/stable/distributed.html#torch.distributed.barrier"


@collective("dist.barrier", doc=DOC)
def barrier(call: Site) -> None:
    x = call.input()
    call.overwrite(x, x.ranks)
    call.run()
