"""known.toml: the faults already triaged, each pinned by a witness and described as narrowly as it can be."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

import tomli_w
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from harness._case import Case
from harness._errors import ConformError
from harness._modes import COMPILED, MODES, uses_inductor
from harness._traits import all_hold
from harness._userfile import read_toml


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from error
    return text


def _range(text: str) -> str:
    SpecifierSet(text)
    return text


def _mode(name: str) -> str:
    if name not in (*MODES, "compiled"):
        raise ValueError(f"use compiled or one of {', '.join(MODES)}")
    return name


def _link(text: str) -> str:
    if text and not text.startswith(("https://", "http://")):
        raise ValueError("use a link that starts with https://")
    return text


class Entry(BaseModel):
    """See docs/known-faults.md for each key."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    id: str = Field(pattern=r"^[\w.+-]+$")
    title: str
    cause: str
    ops: list[str] = Field(min_length=1)
    backends: list[str] = []
    torch: Annotated[str, AfterValidator(_range)] = ""
    modes: list[Annotated[str, AfterValidator(_mode)]] = Field(min_length=1)
    verdicts: list[Literal["wrong", "error", "accepted", "hang", "crash", "graph-break"]] = Field(min_length=1)
    traits: list[str] = []
    error: Annotated[str, AfterValidator(_pattern)] = ""
    symptoms: list[Literal["result", "input", "storage", "gradient", "metadata", "return"]] = []
    trigger: list[str] = []
    hit_rate: float = Field(default=1.0, gt=0, le=1)
    link: Annotated[str, AfterValidator(_link)] = ""
    fix: str = ""
    workaround: str = ""
    witness: Case

    @model_validator(mode="after")
    def _is_narrow(self) -> "Entry":
        if "error" in self.verdicts and not self.error:
            raise ValueError("an entry for errors needs an `error` pattern, or it would hide every other error")
        if "wrong" in self.verdicts and self.traits and not self.trigger:
            raise ValueError("an entry for wrong results needs a `trigger`, or it would hide other wrong results")
        if not self.witness.calls:
            raise ValueError("the witness needs at least one call")
        return self

    def covers_release(self, torch: str) -> bool:
        return SpecifierSet(self.torch).contains(Version(torch).base_version)

    def covers_backend(self, transport: str) -> bool:
        return not self.backends or transport in self.backends

    def covers_mode(self, mode: str) -> bool:
        """`inductor` includes its variants, and `compiled` is every mode but eager."""
        family = {mode, "inductor" if uses_inductor(mode) else mode, "compiled" if mode in COMPILED else mode}
        return not family.isdisjoint(self.modes)

    def covers_calls(self, traits: Sequence[Collection[str]]) -> bool:
        ops = "|".join(f"op={op}" for op in self.ops)
        return any(all_hold([ops, *self.traits], each) for each in traits)

    def to_toml(self) -> str:
        fields = self.model_dump(exclude_defaults=True, mode="json")
        return "[[fault]]\n" + "".join(f"{key} = {_inline(value)}\n" for key, value in fields.items())


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: Literal[1] = 1
    fault: list[Entry] = []


def load_known(path: Path) -> list[Entry]:
    entries = read_toml(path, _File).fault
    ids = [entry.id for entry in entries]
    if repeated := next((name for name in ids if ids.count(name) > 1), None):
        raise ConformError(f"{path}: two entries have the id {repeated}; rename one")
    return entries


def _inline(value: object) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{key} = {_inline(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    return tomli_w.dumps({"v": value}).removeprefix("v = ").rstrip()
