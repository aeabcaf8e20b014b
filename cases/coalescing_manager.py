"""Calls made inside the manager give what they would give one by one."""

import torch

from harness import Site, collective

SOURCE = "https://github.com/pytorch/pytorch/blob/main/torch/distributed/distributed_c10d.py"


@collective("dist._coalescing_manager", doc=SOURCE)
def coalesced(call: Site) -> None:
    if not call.shape:
        call.skip("0-d tensors cannot be concatenated")
    inner = call.choose("inner", ["all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor"])
    op = [] if inner == "all_gather_into_tensor" else [call.reduction()]
    scattered = inner == "reduce_scatter_tensor"
    xs = call.inputs([call.scaled(), (call.size,)] if scattered else [call.shape, (3,)], unlike=True)
    # The docstring rules out unlike reduce ops, but not unlike collectives.
    second = call.choose("second", ["alike", "all_reduce"] if scattered else ["alike"], chance=0.15)
    group, lines = call.group(), []
    for index, each in enumerate(zip(*xs.ranks, strict=True)):
        function, out = inner, []
        if index and second == "all_reduce":
            call.may_refuse("unlike collectives in one manager", r"to be the same type")
            function = second
        if function == "all_reduce":
            call.overwrite(xs, call.reduce(each), index=index)
        else:
            out = [call.output(call.reduce(each).tensor_split(call.size) if scattered else torch.cat(each)).name]
        lines.append(f"    dist.{function}({', '.join([*out, f'{xs}[{index}]', *op])}, group={group})")
    if call.choose("async", ["no", "yes"]) == "yes":
        call.lines(f"with dist._coalescing_manager({group}, async_ops=True) as manager:", *lines, "manager.wait()")
    else:
        call.lines(f"with dist._coalescing_manager({group}):", *lines)
