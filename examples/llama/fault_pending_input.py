"""Right, but compiled it loses the embedding's gradient from torch 2.13 on. It is a witness for known.toml."""

from llama import batch, loss, model, optimizer
from plan_fsdp_sequence_2d import modules_to_compile, shard, split


def parallelize(model, world_size, device):
    return shard(model, world_size, device)
