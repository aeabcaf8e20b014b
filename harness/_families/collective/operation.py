"""An operation, as its case file declares it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness._program.emit import is_imported


@dataclass(frozen=True)
class Operation:
    name: str
    describe: Callable[[Any], None]  # it takes a Site
    doc: str
    function: str
    also: tuple[str, ...]
    traced: bool
    differentiable: bool
    min_size: int
    typical: bool
    path: Path = Path()

    @property
    def module(self) -> str:
        """`dist`, `funcol`, `nn` or a library: it decides how groups and reduce ops are spelled."""
        return self.function.partition(".")[0]

    @property
    def takes_async_op(self) -> bool:
        """Or else gives a pending result, as PyTorch's do. A library's function is taken to wait."""
        return not is_imported(self.function)
