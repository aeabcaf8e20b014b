"""`conform fix`."""

import argparse
from pathlib import Path

from harness._errors import ConformError
from harness._run.probe import active_interpreter, find_interpreter, probe
from harness._store import writer
from harness.fixes import available
from harness.fixes._export import PATCHABLE, exported_module, upstream_patch


def main(arguments: argparse.Namespace) -> int:
    if arguments.list:
        for name, summary in available().items():
            print(f"{name:<24}{summary}{' (has --diff)' * (name in PATCHABLE)}")
    elif arguments.export:
        path, module = Path(arguments.export), exported_module()
        if path.exists() and (path.is_dir() or module.partition("\n")[0].encode() not in path.read_bytes()):
            raise ConformError(f"{path} exists and is not an earlier export; choose another name")
        writer.write(path, module)
        print(f"Wrote {path}. Import it and call apply() on every rank.")
    else:
        facts = probe(find_interpreter(arguments.python or active_interpreter()), "cpu", None, None)
        print(upstream_patch(arguments.diff, Path(facts["torch_path"])), end="")
    return 0
