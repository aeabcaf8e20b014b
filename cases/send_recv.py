"""Point-to-point calls, around a ring: each rank sends to the next and receives from the last."""

from harness import Site, collective

DOC = "https://docs.pytorch.org/docs/stable/distributed.html#torch.distributed.send"


def ring(call: Site) -> tuple[str, str]:
    """The arguments of the send and of the receive."""
    ranks, group = range(call.size), call.group()
    x = call.input()
    out = call.output([x.ranks[rank - 1] for rank in ranks])
    to = call.peer("dst", [(rank + 1) % call.size for rank in ranks])
    source = call.peer("src", [(rank - 1) % call.size for rank in ranks])
    return f"{x}, {to}, group={group}", f"{out}, {source}, group={group}"


def leader_first(call: Site, send: str, receive: str, *then: str) -> None:
    """One rank sends first, since a ring in which all do may block."""
    leader = f"if rank == {call.members[0]}:"
    call.lines(leader, f"    {send}", f"    {receive}", "else:", f"    {receive}", f"    {send}", *then)


@collective("dist.send", doc=DOC, min_size=2)
def blocking(call: Site) -> None:
    send, receive = ring(call)
    leader_first(call, f"dist.send({send})", f"dist.recv({receive})")


@collective("dist.isend", doc=DOC, min_size=2)
def asynchronous(call: Site) -> None:
    send, receive = ring(call)
    waits = "sending.wait()", "receiving.wait()"
    leader_first(call, f"sending = dist.isend({send})", f"receiving = dist.irecv({receive})", *waits)


@collective("dist.batch_isend_irecv", doc=DOC, min_size=2)
def batched(call: Site) -> None:
    send, receive = ring(call)
    ops = f"dist.P2POp(dist.isend, {send}), dist.P2POp(dist.irecv, {receive})"
    ops = ops.replace("dst=", "peer=").replace("src=", "peer=")
    call.lines(f"for work in dist.batch_isend_irecv([{ops}]):", "    work.wait()")
