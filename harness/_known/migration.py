"""Brings an entry of a known.toml of format 1 to today's keys. One that has today's keys already stays as it is."""

from typing import Annotated, Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version
from pydantic import AfterValidator, BaseModel, ConfigDict

from harness._run.environments import RELEASES
from harness._userfile import release_range

# They described the evidence for excusing a failure, which a run on the control build now gives.
_DROPPED = ("trigger", "predicts", "spills", "change", "hit_rate", "unconfirmed")


class _Folded(BaseModel):
    """The keys that became parts of others, and those others."""

    model_config = ConfigDict(extra="allow")

    torch: Annotated[str, AfterValidator(release_range)] = ""
    seen_on: list[str] = []
    absent_on: list[str] = []
    verdicts: list[str] = []
    symptoms: list[str] = []
    backends: list[str] = []
    devices: list[str] = []
    link: str = ""
    related: list[str] = []
    links: list[str] = []


def from_format_1(entry: Any) -> dict[str, Any]:
    old = _Folded.model_validate(entry)
    wrong = [f"wrong {symptom}" for symptom in old.symptoms] or ["wrong"]
    places = [f"{backend} on {device}" for backend in old.backends or ["*"] for device in old.devices]
    outside = [release for release in RELEASES if release not in SpecifierSet(old.torch)]
    if seen := [release for release in old.seen_on if release not in outside and not release.startswith("!")]:
        outside = [release for release in outside if Version(release) > min(map(Version, seen))]
    absent = dict.fromkeys([*old.absent_on, *outside])
    return {key: value for key, value in (old.model_extra or {}).items() if key not in _DROPPED} | {
        "seen_on": [*(each for each in old.seen_on if each not in outside), *(f"!{release}" for release in absent)],
        "verdicts": [each for verdict in old.verdicts for each in (wrong if verdict == "wrong" else [verdict])],
        "backends": places or old.backends,
        "links": [*old.links, *filter(None, [old.link]), *(f"near {link}" for link in old.related)],
    }
