"""Prints the options of the torch that runs it whose names speak of communication."""

import importlib
import re

MODULES = ("_inductor.config", "_inductor.config_comms", "_dynamo.config", "_functorch.config", "distributed.config")
WORDS = (
    r"(?<![a-z])(comms?|communication|ddp|fsdp|nccl|spmd|p2p|symm|ranks?)(?![a-z])|collective|bucket|overlap|reorder"
    r"|distributed|all_gather|reduce_scatter|all_?reduce|pipeline_tp|node_bw|torchcomms"
)

for name in (f"torch.{module}" for module in (*MODULES, "compiler.config")):
    try:
        options = importlib.import_module(name).get_config_copy()
    except ImportError:
        continue
    print(*(f"{name}.{key}" for key in options if re.search(WORDS, key) or "iterative" in key))
