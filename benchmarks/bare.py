"""No harness: under torchrun, runs the programs of a JSON file and prints the seconds for all but the first."""

import json
import linecache
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from harness._program import prelude, shards


def main() -> None:
    work = json.loads(Path(sys.argv[1]).read_text())
    dist.init_process_group("gloo")
    rank, device, started = dist.get_rank(), torch.device("cpu"), 0.0
    scope: dict[str, Any] = {k: v for k, v in (vars(prelude) | vars(shards)).items() if not k.startswith("__")}
    for at, (text, reused) in enumerate(work["programs"]):
        started = time.monotonic() if at <= 1 else started
        linecache.cache["case.py"] = len(text), None, text.splitlines(True), "case.py"
        exec(compile(text, "case.py", "exec"), scope)
        if not reused:
            program = scope["program"]
            if work["compile"]:
                torch.compiler.reset()
                program = torch.compile(program, **work["compile"])
        for arguments in scope["each_round"](rank, device):
            for value in scope["observe"](program, rank, device, *arguments).values():
                if torch.is_tensor(value):
                    value.clone()
    if rank == 0:
        print(time.monotonic() - started)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
