"""Every rank gets the source rank's tensor."""

from harness import Site, collective


@collective("dist.broadcast", doc="https://docs.pytorch.org/docs/stable/distributed.html")
def in_place(call: Site) -> None:
    x, root = call.input(), call.root()
    call.overwrite(x, x.ranks[root])
    call.run(x, call.peer("src", root))
