"""Checks PyTorch's collectives against their documentation, in eager and under torch.compile.

The names in `__all__` are the public API. They load on first use, because workers import this
package in interpreters that have nothing but torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness import fixes
    from harness._api import Finding, check
    from harness._errors import ConformError
    from harness._families.collective.catalog import collective
    from harness._families.collective.site import Site
    from harness._store.table import load

__all__ = ["ConformError", "Finding", "Site", "check", "collective", "fixes", "load"]

_HOMES = {
    "ConformError": "_errors",
    "Finding": "_api",
    "check": "_api",
    "Site": "_families.collective.site",
    "collective": "_families.collective.catalog",
    "load": "_store.table",
}


def __getattr__(name: str) -> object:
    if name == "fixes":
        return import_module("harness.fixes")
    if name in _HOMES:
        return getattr(import_module(f"harness.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'harness' has no attribute {name!r}")
