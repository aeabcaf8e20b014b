"""Gloo's coalesced gather, which every functional gather uses, reads a CUDA tensor as host memory and crashes
(pytorch/pytorch#152645). Workers and repro scripts run this text, which sends each tensor through the plain gather."""

import torch


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _gather_each(outputs: list[torch.Tensor], inputs: list[torch.Tensor], group: object, *_: object) -> object:
    *earlier, last = (torch.ops.c10d._allgather_base_(*pair, group)[1] for pair in zip(outputs, inputs, strict=True))
    for work in earlier:
        torch.distributed.Work.unbox(work).wait()
    return last


_kernels = torch.library.Library("c10d", "IMPL")
_kernels.impl("allgather_into_tensor_coalesced_", _gather_each, "CUDA")
