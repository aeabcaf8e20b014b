"""Loads case files by path. The shipped ones get no special treatment."""

import runpy
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from harness._errors import ConformError
from harness._families.collective.operation import Operation
from harness._families.collective.site import Site


def collective(
    name: str,
    *,
    doc: str,
    function: str | None = None,
    also: Sequence[str] = (),
    traced: bool = False,
    differentiable: bool = False,
    min_size: int = 1,
    typical: bool = False,
) -> Callable[[Callable[[Site], None]], Operation]:
    """Declare an operation in a case file.

    `name` stays the same across torch's renames. It is also the function to call, unless `function`
    is given; `also` lists its other spellings. `doc` links to the documented behaviour. `traced` says
    that Dynamo claims to trace it, which makes a graph break a finding. A fault that any operation would
    show is reported once, under the one that is `typical`.
    """

    def declare(describe: Callable[[Site], None]) -> Operation:
        return Operation(name, describe, doc, function or name, tuple(also), traced, differentiable, min_size, typical)

    return declare


def load_catalog(folder: Path) -> dict[str, Operation]:
    if not folder.is_dir():
        raise ConformError(f"--cases {folder} is not a folder; give one that holds case files")
    catalog: dict[str, Operation] = {}
    sys.path += [str(folder)] * (str(folder) not in sys.path)  # for a case file's neighbours
    for path in sorted(folder.glob("[!_.]*.py")):
        try:
            found = [value for value in runpy.run_path(str(path)).values() if isinstance(value, Operation)]
        except Exception as error:
            raise ConformError(f"{path} failed to import ({type(error).__name__}: {error}); fix it") from error
        for op in found:
            if op.name in catalog:
                raise ConformError(f"{op.name} is declared in {catalog[op.name].path} and {path}; rename one")
            catalog[op.name] = replace(op, path=path)
    if not catalog:
        raise ConformError(f"{folder} declares no operation; see docs/adding-a-collective.md")
    return catalog
