"""No harness: under torchrun, takes three steps of a training file."""

import runpy
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def main() -> None:
    dist.init_process_group("gloo")
    sys.path.insert(0, str(Path(sys.argv[1]).parent))
    file, rank, size = runpy.run_path(sys.argv[1]), dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = file["parallelize"](file["model"](), size, torch.device("cpu"))
    optimizer = file["optimizer"](list(model.parameters()))
    for step in range(3):
        batch = file["batch"](step)
        optimizer.zero_grad()
        file["loss"](model, *(file["split"](batch, rank, size) if "split" in file else batch)).backward()
        optimizer.step()
    print("trained", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
