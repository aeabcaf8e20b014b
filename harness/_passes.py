"""passes.toml: the compiler's passes, how to switch each, how to see it fire, and which graphs provoke it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from packaging.specifiers import SpecifierSet
from packaging.version import Version
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from harness._config import split_option
from harness._userfile import dotted_keys, pattern, read_toml, release_range

FILE = "passes.toml"
ON, OFF = "on", "off"


def _in_full(settings: dict[str, Any]) -> dict[str, Any]:
    full = {n if n.startswith("torch.") else f"torch._inductor.config.{n}": value for n, value in settings.items()}
    for name in full:
        split_option(name)
    return full


def _function(name: str) -> str:
    if not re.fullmatch(r"[\w.]+:[\w.]+", name):
        raise ValueError("write it as module:function")
    return name


_Settings = Annotated[dict[str, Any], BeforeValidator(dotted_keys), AfterValidator(_in_full)]
_Name = Annotated[str, Field(pattern=r"^\w+$")]


class Pass(BaseModel):
    """See docs/passes.md for each key."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    about: str = ""
    torch: dict[Literal["cpu", "cuda"], Annotated[str, AfterValidator(release_range)]] = {"cpu": "", "cuda": ""}
    on: _Settings = {}
    off: _Settings = Field(min_length=1)
    variants: dict[_Name, _Settings] = {}
    watch: list[Annotated[str, AfterValidator(_function)]] = Field(min_length=1)
    shows: Annotated[str, AfterValidator(pattern)] = ""
    against: dict[str, Any] = {}
    provoked_by: list[str] = []
    graphs: Literal["any", "training", "inference"] = "any"
    traces: list[str] = []
    short: bool = False
    narrow: bool = False
    costly: bool = False
    asked_only: bool = False

    @model_validator(mode="after")
    def _has_distinct_variants(self) -> "Pass":
        if not {ON, OFF}.isdisjoint(self.variants):
            raise ValueError("a variant cannot be called on or off")
        return self

    @model_validator(mode="after")
    def _is_costly_only_by_default(self) -> "Pass":
        if self.costly and self.on:
            raise ValueError("costly is for a pass that is on by default; use short")
        return self

    @property
    def by_default(self) -> bool:
        return not self.on

    def settings(self, variant: str) -> dict[str, Any]:
        """Raises KeyError."""
        return self.off if variant == OFF else self.on | ({} if variant == ON else self.variants[variant])

    def exists_on(self, torch: str, device: str) -> bool:
        releases = next((releases for kind, releases in self.torch.items() if kind == device), None)
        return releases is not None and SpecifierSet(releases).contains(Version(torch).base_version)


Passes = Mapping[str, Pass]


class PassFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: Literal[1] = 1
    passes: dict[_Name, Pass] = Field(default={}, alias="pass")
    left_out: dict[str, str] = {}


def load_passes(cases_folder: Path) -> PassFile:
    """A folder of case files need not have any."""
    path = cases_folder / FILE
    return read_toml(path, PassFile) if path.exists() else PassFile()
