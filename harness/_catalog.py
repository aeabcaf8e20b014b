"""Loads case files by path. The shipped ones get no special treatment."""

from __future__ import annotations

import runpy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from harness._errors import ConformError

if TYPE_CHECKING:
    from harness._render.site import Site


@dataclass(frozen=True)
class Collective:
    name: str
    describe: Callable[[Site], None]
    doc: str
    function: str
    also: tuple[str, ...]
    traced: bool
    differentiable: bool
    min_size: int
    typical: bool
    path: Path = Path()

    @property
    def family(self) -> str:
        """`dist`, `funcol` or `nn`: it decides how groups and reduce ops are spelled."""
        return self.function.partition(".")[0]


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
) -> Callable[[Callable[[Site], None]], Collective]:
    """Declare an operation in a case file.

    `name` stays the same across torch's renames. It is also the function to call, unless `function`
    is given; `also` lists its other spellings. `doc` links to the documented behaviour. `traced` says
    that Dynamo claims to trace it, which makes a graph break a finding. A fault that any operation would
    show is reported once, under the one that is `typical`.
    """

    def declare(describe: Callable[[Site], None]) -> Collective:
        return Collective(name, describe, doc, function or name, tuple(also), traced, differentiable, min_size, typical)

    return declare


def shipped_cases() -> Path:
    package = Path(__file__).resolve().parent
    in_wheel = package / "_cases"
    return in_wheel if in_wheel.is_dir() else package.parent / "cases"


def load_catalog(folder: Path) -> dict[str, Collective]:
    if not folder.is_dir():
        raise ConformError(f"--cases {folder} is not a folder; give one that holds case files")
    catalog: dict[str, Collective] = {}
    for path in sorted(folder.glob("[!_.]*.py")):
        try:
            found = [value for value in runpy.run_path(str(path)).values() if isinstance(value, Collective)]
        except Exception as error:
            raise ConformError(f"{path} failed to import ({type(error).__name__}: {error}); fix it") from error
        for op in found:
            if op.name in catalog:
                raise ConformError(f"{op.name} is declared in {catalog[op.name].path} and {path}; rename one")
            catalog[op.name] = replace(op, path=path)
    if not catalog:
        raise ConformError(f"{folder} declares no operation; see docs/adding-a-collective.md")
    return catalog
