"""One rank gets all ranks' inputs as a list."""

from harness import Site, collective

DOC = "https://docs.pytorch.org/docs/stable/distributed.html#torch.distributed.gather"
AUTOGRAD = "https://github.com/pytorch/pytorch/blob/main/torch/distributed/nn/functional.py"


@collective("dist.gather", doc=DOC)
def in_place(call: Site) -> None:
    x, root = call.input(), call.root()
    call.run(x, call.outputs(x.ranks, only=root), call.peer("dst", root))


@collective("nn.gather", doc=AUTOGRAD, differentiable=True)
def autograd(call: Site) -> None:
    x, root = call.input(), call.root()
    results = [[sent if rank == root else None for rank in range(call.size)] for sent in x.ranks]
    call.returns_list(results, x, call.peer("dst", root))
