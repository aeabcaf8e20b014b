"""known.toml: the faults already triaged. An entry names a fault, says where it was seen, and has an example case."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import tomli_w
from packaging.version import Version
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from harness._config import split_option
from harness._errors import ConformError
from harness._families.registry import FAMILIES
from harness._families.subject import Patch
from harness._families.training import Trainings
from harness._known.migration import from_format_1
from harness._modes import COMPILED, MODES, uses_inductor
from harness._patterns import all_hold
from harness._program.graph import Role
from harness._settings import Plan
from harness._userfile import dotted_keys, pattern, read_toml

_NEAR = "near "
_VERDICTS = (
    "wrong",
    *(f"wrong {role}" for role in get_args(Role)),
    "error",
    "accepted",
    "hang",
    "crash",
    "graph-break",
    "unsupported",
)


def _mode(name: str) -> str:
    if name not in (*MODES, "compiled"):
        raise ValueError(f"use compiled or one of {', '.join(MODES)}")
    return name


def _verdict(text: str) -> str:
    if text not in _VERDICTS:
        raise ValueError(f"use one of {', '.join(_VERDICTS)}")
    return text


def _backend(text: str) -> str:
    if " on " in text and text.partition(" on ")[2] not in ("cpu", "cuda", "xla", "tpu"):
        raise ValueError("the devices are cpu, cuda, xla and tpu, as in: gloo on cpu")
    return text


def _link(text: str) -> str:
    if text and not text.removeprefix(_NEAR).startswith(("https://", "http://")):
        raise ValueError("use a link that starts with https://")
    return text


def _release(text: str) -> str:
    if not re.fullmatch(r"!?\d+\.\d+\.\d+", text):
        raise ValueError("write the release in full, like 2.13.0, or !2.16.0 for one without the fault")
    return text


def _family(name: str) -> str:
    if name not in (searched := [each.name for each in FAMILIES.values() if each.searched or each is Trainings]):
        raise ValueError(f"use one of {', '.join(searched)}")
    return name


def _config_option(name: str) -> str:
    split_option(name)
    return name


_Link = Annotated[str, AfterValidator(_link)]
_Release = Annotated[str, AfterValidator(_release)]
_Config = Annotated[
    dict[Annotated[str, AfterValidator(_config_option)], bool | int | float | str], BeforeValidator(dotted_keys)
]


_version = cache(Version)


@cache
def _adapter(record: type) -> TypeAdapter[Any]:
    return TypeAdapter(record)


class Entry(BaseModel):
    """See docs/known-faults.md for each key."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    id: str = Field(pattern=r"^[\w.+-]+$")
    title: str
    cause: str
    basis: Literal["documented", "modes-disagree", "unspecified"] | None = None
    doc: _Link = ""
    ops: list[str] = Field(min_length=1)
    backends: list[Annotated[str, AfterValidator(_backend)]] = []
    seen_on: list[_Release] = []
    modes: list[Annotated[str, AfterValidator(_mode)]] = Field(min_length=1)
    verdicts: list[Annotated[str, AfterValidator(_verdict)]] = Field(min_length=1)
    traits: list[str] = []
    error: Annotated[str, AfterValidator(pattern)] = ""
    where: list[str] = []
    step: list[str] = []
    links: list[_Link] = []
    fix: str = ""
    config: _Config = {}
    workaround: str = ""
    family: Annotated[str, AfterValidator(_family)] = "collective"
    witness: Any = None  # a case of that family, with `calls` and a `world_size`; for training, `ops` names files

    @field_validator("witness")
    @classmethod
    def _as_record(cls, witness: object, known: ValidationInfo) -> object:
        family = FAMILIES.get(known.data.get("family", ""))
        return _adapter(family.record).validate_python(witness) if family else witness

    @field_serializer("witness")
    def _as_table(self, witness: object) -> Any:
        record: type = type(witness)
        return witness and _adapter(record).dump_python(witness, mode="json", exclude_defaults=True)

    @model_validator(mode="after")
    def _is_narrow(self) -> "Entry":
        if {"error", "unsupported"} & {*self.verdicts} and not self.error:
            raise ValueError("an entry for errors needs an `error` pattern, or it would hide every other error")
        if self.step and not (self.where and FAMILIES[self.family].audited):
            raise ValueError("`step` is for the dtensor family, and needs `where`, the ATen ops or rules at fault")
        if self.basis == "documented" and not self.doc:
            raise ValueError("a documented fault needs `doc`, the link to what it breaks")
        if both := [release for release in self.seen_on if f"!{release}" in self.seen_on]:
            raise ValueError(f"{both[0]} is listed both with the fault and without it; take one out")
        if self.family == Trainings.name:
            if self.witness or not self.where:
                raise ValueError("an entry for training needs `where`, and takes no `witness`")
        elif not self.witness:
            raise ValueError("`witness` is missing; copy one from a report")
        elif not self.witness.calls:
            raise ValueError("the witness needs at least one call")
        return self

    @property
    def patch(self) -> Patch:
        """The change to torch with which its fault goes away."""
        return Patch((self.fix,) if self.fix else (), tuple(self.config.items()))

    @property
    def bare_verdicts(self) -> list[Any]:
        return list(dict.fromkeys(verdict.partition(" ")[0] for verdict in self.verdicts))

    @property
    def symptoms(self) -> set[str]:
        """The kinds of value that may be wrong. Empty if any may."""
        return set() if "wrong" in self.verdicts else {v.partition(" ")[2] for v in self.verdicts if " " in v}

    @property
    def report(self) -> str:
        return next((link for link in self.links if not link.startswith(_NEAR)), "")

    @property
    def related(self) -> list[str]:
        return [link.removeprefix(_NEAR) for link in self.links if link != self.report]

    @property
    def releases(self) -> dict[str, bool]:
        """Oldest first, each with whether it has the fault."""
        listed = {release.removeprefix("!"): not release.startswith("!") for release in self.seen_on}
        return {release: listed[release] for release in sorted(listed, key=_version)}

    @property
    def is_confirmed(self) -> bool:
        """Whether any release is listed with the fault."""
        return any(self.releases.values())

    def control_for(self, torch: str) -> str:
        """The newest listed release that is not after this build, or else the oldest. Empty if none has the fault."""
        earlier = [release for release in self.releases if _version(release) <= _version(torch)]
        return "" if not self.is_confirmed else earlier[-1] if earlier else next(iter(self.releases))

    def applies_to(self, torch: str) -> bool:
        """False where the fault is listed as absent, so that one which was fixed and came back is new."""
        return self.releases.get(self.control_for(torch) or _version(torch).public, True)

    def was_seen_on(self, torch: str) -> bool:
        """A source build or a nightly is no listed release, whatever its base version."""
        return _version(torch).public in self.seen_on

    def first_seen_before(self, torch: str) -> bool:
        return any(has and _version(release) <= _version(torch) for release, has in self.releases.items())

    def is_expected_on(self, torch: str) -> bool:
        return self.first_seen_before(torch) and self.applies_to(torch)

    def covers_backend(self, backend: str, device: str) -> bool:
        names = {backend, f"{backend} on {device}", f"* on {device}"}
        return not self.backends or not names.isdisjoint(self.backends)

    def covers_place(self, plan: Plan) -> bool:
        return any(self.covers_backend(backend, plan.device) for backend in plan.backend.split("+"))

    def covers_mode(self, mode: str) -> bool:
        """`inductor` includes its variants, and `compiled` is every mode but eager."""
        names = {mode, "inductor" if uses_inductor(mode) else mode, "compiled" if mode in COMPILED else mode}
        return not names.isdisjoint(self.modes)

    def covered_calls(self, traits: Sequence[Collection[str]]) -> set[int]:
        ops = "|".join(f"op={op}" for op in self.ops)
        return {at for at, each in enumerate(traits) if all_hold([ops, *self.traits], each)}

    def covers_calls(self, traits: Sequence[Collection[str]]) -> bool:
        return bool(self.covered_calls(traits))

    def to_toml(self) -> str:
        fields = self.model_dump(exclude_defaults=True, mode="json")
        return "[[fault]]\n" + "".join(f"{key} = {_inline(value)}\n" for key, value in fields.items())


def _migrated(entry: object, file: ValidationInfo) -> object:
    return from_format_1(entry) if file.data.get("format") == 1 else entry


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: Literal[1, 2] = 1
    fault: list[Annotated[Entry, BeforeValidator(_migrated)]] = []


def load_known(path: Path) -> list[Entry]:
    entries = read_toml(path, _File).fault
    ids = [entry.id for entry in entries]
    if repeated := next((name for name in ids if ids.count(name) > 1), None):
        raise ConformError(f"{path}: two entries have the id {repeated}; rename one")
    return entries


def _key(name: str) -> str:
    return tomli_w.dumps({name: 0}).removesuffix(" = 0\n")


def _inline(value: object) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_key(key)} = {_inline(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    return tomli_w.dumps({"v": value}).removeprefix("v = ").rstrip()
