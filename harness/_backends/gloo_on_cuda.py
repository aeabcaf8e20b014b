"""What Gloo needs to carry CUDA tensors. Workers and repro scripts run this text."""

from typing import Any

import torch
import torch.distributed.device_mesh


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _gather_each(outputs: list[torch.Tensor], inputs: list[torch.Tensor], group: object, *_: object) -> object:
    """Its coalesced gather, which every functional gather uses, crashes on them: pytorch/pytorch#152645."""
    *earlier, last = (torch.ops.c10d._allgather_base_(*pair, group)[1] for pair in zip(outputs, inputs, strict=True))
    for work in earlier:
        torch.distributed.Work.unbox(work).wait()
    return last


def _group_without_nccl(*arguments: Any, **keywords: Any) -> object:
    """Older releases give NCCL the CUDA tensors of a mesh over all ranks, though the ranks share a GPU."""
    if keywords.get("backend") == "cpu:gloo,cuda:nccl":
        keywords["backend"] = "gloo"
    return torch.distributed.new_group(*arguments, **keywords)


vars(torch.distributed.device_mesh)["new_group"] = _group_without_nccl
_kernels = torch.library.Library("c10d", "IMPL")
_kernels.impl("allgather_into_tensor_coalesced_", _gather_each, "CUDA")
