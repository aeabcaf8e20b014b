"""Each rank splits its input along dim 0, sends piece j to rank j, and concatenates what arrives."""

import torch

from harness import Site, collective

DOC = "https://docs.pytorch.org/docs/stable/distributed.html#torch.distributed.all_to_all_single"
FUNCTIONAL = "https://github.com/pytorch/pytorch/blob/main/torch/distributed/_functional_collectives.py"
AUTOGRAD = "https://github.com/pytorch/pytorch/blob/main/torch/distributed/nn/functional.py"


def exchange(call: Site) -> tuple[object, list[torch.Tensor], list[str]]:
    """The input, each rank's result, and the output and input split sizes as arguments."""
    rows, *rest = call.shape or (1,)
    ranks = range(call.size)
    splits = call.choose("splits", ["implicit", "even", "uneven"])
    sent = [[rows + ((i + 2 * j) % 3 - 1 if splits == "uneven" and rows else 0) for j in ranks] for i in ranks]
    x = call.input([(sum(sizes), *rest) for sizes in sent])
    pieces = [tensor.split(sizes) for tensor, sizes in zip(x.ranks, sent, strict=True)]
    results = [torch.cat([pieces[i][j] for i in ranks]) for j in ranks]
    if splits == "implicit":
        return x, results, ["None", "None"]
    received = [[sent[i][j] for i in ranks] for j in ranks]
    return x, results, [call.argument("out_splits", received), call.argument("in_splits", sent)]


@collective("dist.all_to_all_single", doc=DOC, traced=True)
def in_place(call: Site) -> None:
    x, results, splits = exchange(call)
    call.run(call.output(results, checks=["dtype"]), x, *splits)


@collective(
    "funcol.all_to_all_single",
    doc=FUNCTIONAL,
    also=[
        "funcol.all_to_all_single_autograd",
        "torch.ops.c10d_functional.all_to_all_single",
        "dist.functional_collectives.all_to_all_single",
    ],
    traced=True,
    differentiable=True,
)
def functional(call: Site) -> None:
    if call.differentiated and not call.function.endswith("_autograd"):
        call.requires("funcol.all_to_all_single_backward")
    x, results, splits = exchange(call)
    call.returns(results, x, *splits)


@collective("nn.all_to_all_single", doc=AUTOGRAD, differentiable=True)
def autograd(call: Site) -> None:
    x, results, splits = exchange(call)
    call.returns(results, call.output([result.detach() for result in results]), x, *splits)
