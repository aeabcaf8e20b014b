"""The script that the interpreter under test runs: `boot.py probe|seal|torchrun|serve ...`.

It loads the package by path, so nothing is installed and none of the driver's packages come into view.
"""

import importlib.util
import os
import sys
from pathlib import Path


def main() -> None:
    package = Path(__file__).resolve().parent.parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != package / "_worker"]
    spec = importlib.util.spec_from_file_location("harness", package / "__init__.py")
    assert spec and spec.loader
    sys.modules["harness"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["harness"])

    from harness._worker import probe, stock, supervisor

    command, *arguments = sys.argv[1:]
    if command in ("probe", "seal"):
        probe.main() if command == "probe" else stock.seal()
        return
    supervisor.die_with_parent()
    if command == "torchrun":
        os.execv(sys.executable, [sys.executable, "-m", "torch.distributed.run", *arguments])
    if "PYTHONHASHSEED" not in os.environ:
        # Sets then have another order on each rank, as in a real job, but the same one in every run.
        seed = int(os.environ.get("RANK", 0)) + 1
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": str(seed)})
    supervisor.main(*arguments)


if __name__ == "__main__":
    main()
