"""Tensor and sequence parallel for the Llama, with DTensor."""

from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

COLUMNS, ROWS = ("attn.query", "attn.key", "attn.value", "mlp.gate", "mlp.up"), ("attn.out", "mlp.down")


def tensor_parallel(model, mesh):
    for layer in model.layers:
        styles = {name: ColwiseParallel() for name in COLUMNS} | {name: RowwiseParallel() for name in ROWS}
        parallelize_module(layer, mesh, styles)
    ends = {"embed": RowwiseParallel(input_layouts=Replicate()), "head": ColwiseParallel(output_layouts=Replicate())}
    return parallelize_module(model, mesh, ends)


def sequence_parallel(model, mesh):
    """Between the linear layers each rank holds a stretch of the sequence."""
    for layer in model.layers:
        styles = {name: ColwiseParallel() for name in COLUMNS}
        styles |= {name: RowwiseParallel(output_layouts=Shard(1)) for name in ROWS}
        for name in ("attn", "mlp"):
            styles[f"{name}_norm"] = SequenceParallel()
            styles[name] = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
        parallelize_module(layer, mesh, styles)
    ends = {
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "norm": SequenceParallel(),
        "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    return parallelize_module(model, mesh, ends)
