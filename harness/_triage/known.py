"""known.toml: the faults already triaged, each pinned by a witness and described as narrowly as it can be."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli_w
from packaging.specifiers import SpecifierSet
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
from harness._modes import COMPILED, MODES, uses_inductor
from harness._patterns import all_hold
from harness._program.nodes import Value
from harness._settings import Plan
from harness._triage.predictions import PREDICTIONS
from harness._userfile import dotted_keys, pattern, read_toml, release_range


def _mode(name: str) -> str:
    if name not in (*MODES, "compiled"):
        raise ValueError(f"use compiled or one of {', '.join(MODES)}")
    return name


def _link(text: str) -> str:
    if text and not text.startswith(("https://", "http://")):
        raise ValueError("use a link that starts with https://")
    return text


def _release(text: str) -> str:
    if not re.fullmatch(r"\d+\.\d+\.\d+", text):
        raise ValueError("write the release in full, like 2.13.0")
    return text


def _family(name: str) -> str:
    if name not in (searched := [each.name for each in FAMILIES.values() if each.searched or each is Trainings]):
        raise ValueError(f"use one of {', '.join(searched)}")
    return name


def _prediction(name: str) -> str:
    if name not in PREDICTIONS:
        raise ValueError(f"use one of {', '.join(PREDICTIONS)}")
    return name


def _config_option(name: str) -> str:
    split_option(name)
    return name


_Link = Annotated[str, AfterValidator(_link)]
_Release = Annotated[str, AfterValidator(_release)]
_Config = Annotated[
    dict[Annotated[str, AfterValidator(_config_option)], bool | int | float | str], BeforeValidator(dotted_keys)
]
_Predictions = Annotated[dict[str, Annotated[str, AfterValidator(_prediction)]], BeforeValidator(dotted_keys)]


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
    backends: list[str] = []
    devices: list[Literal["cpu", "cuda", "xla", "tpu"]] = []
    unconfirmed: bool = False
    torch: Annotated[str, AfterValidator(release_range)] = ""
    seen_on: list[_Release] = []
    absent_on: list[_Release] = []
    modes: list[Annotated[str, AfterValidator(_mode)]] = Field(min_length=1)
    verdicts: list[Literal["wrong", "error", "accepted", "hang", "crash", "graph-break"]] = Field(min_length=1)
    traits: list[str] = []
    error: Annotated[str, AfterValidator(pattern)] = ""
    symptoms: list[Literal["result", "input", "storage", "gradient", "metadata", "return"]] = []
    spills: bool = False
    config: _Config = {}
    change: dict[str, Value] = {}
    trigger: list[str] = []
    predicts: _Predictions = {}
    where: list[str] = []
    step: list[str] = []
    hit_rate: float = Field(default=1.0, gt=0, le=1)
    link: _Link = ""
    related: list[_Link] = []
    fix: str = ""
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
        if "error" in self.verdicts and not self.error:
            raise ValueError("an entry for errors needs an `error` pattern, or it would hide every other error")
        if "wrong" in self.verdicts and self.traits and not (self.has_cure or self.predicts or self.step):
            raise ValueError(
                "an entry for wrong results needs a `trigger`, `change`, `config`, `fix` or `predicts`, "
                "or it would hide other wrong results"
            )
        if self.step and not (self.where and FAMILIES[self.family].audited):
            raise ValueError("`step` is for the dtensor family, and needs `where`, the ATen ops or rules at fault")
        if self.basis == "documented" and not self.doc:
            raise ValueError("a documented fault needs `doc`, the link to what it breaks")
        if both := set(self.seen_on) & set(self.absent_on):
            raise ValueError(f"{min(both)} is in both `seen_on` and `absent_on`; take it out of one")
        if self.unconfirmed and self.seen_on:
            raise ValueError("a fault that was seen is confirmed; take out `unconfirmed` or `seen_on`")
        if self.family == Trainings.name:
            if self.witness or not (self.patch and self.where):
                raise ValueError("an entry for training needs a `fix` or `config`, and `where`; it takes no `witness`")
        elif not self.witness:
            raise ValueError("`witness` is missing; copy one from a report")
        elif not self.witness.calls:
            raise ValueError("the witness needs at least one call")
        return self

    @property
    def patch(self) -> Patch:
        """The cure that mends torch and leaves the program as it is."""
        return Patch((self.fix,) if self.fix else (), tuple(self.config.items()))

    @property
    def has_cure(self) -> bool:
        return bool(self.patch or self.change or self.trigger)

    @property
    def known_by(self) -> str:
        """The evidence on which it excuses a failure."""
        foretold = self.predicts or set(self.verdicts) <= {"error", "graph-break"}
        return (
            " and ".join(["step"] * bool(self.step) + ["cure"] * self.has_cure + ["prediction"] * bool(foretold))
            or "minimal case"
        )

    @property
    def takes_several_calls(self) -> bool:
        return len(self.witness.calls) > 1

    def covers_release(self, torch: str) -> bool:
        """A source build or a nightly is no listed release, whatever its base version."""
        version = Version(torch)
        return SpecifierSet(self.torch).contains(version.base_version) and version.public not in self.absent_on

    def was_seen_on(self, torch: str) -> bool:
        return Version(torch).public in self.seen_on

    def is_expected_on(self, torch: str) -> bool:
        """Going by the nearest release before it on which the witness was run."""
        earlier = [release for release in (*self.seen_on, *self.absent_on) if Version(release) <= Version(torch)]
        if self.unconfirmed or not self.covers_release(torch):
            return False
        return max(earlier, key=Version) in self.seen_on if earlier else not self.absent_on

    def covers_family(self, name: str) -> bool:
        return self.family in (name, *(FAMILIES[name].built_from if name in FAMILIES else ()))

    def covers_backend(self, backend: str) -> bool:
        return not self.backends or backend in self.backends

    def covers_place(self, plan: Plan) -> bool:
        return self.covers_backend(plan.backend) and (not self.devices or plan.device in self.devices)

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


def _key(name: str) -> str:
    return tomli_w.dumps({name: 0}).removesuffix(" = 0\n")


def _inline(value: object) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_key(key)} = {_inline(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    return tomli_w.dumps({"v": value}).removeprefix("v = ").rstrip()
