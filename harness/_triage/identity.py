"""Names a finding after what its minimal case still needs, and drafts the entry that would match it."""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

from packaging.version import Version

from harness._backends import make_backend
from harness._families.base import Family
from harness._families.subject import Subject
from harness._judge.errors import first_error
from harness._judge.verdict import Judgement
from harness._known.entries import Entry
from harness._modes import EAGER, uses_inductor
from harness._settings import Plan
from harness._triage.blame import Culprit
from harness._triage.triggers import phrase
from harness._trials.failure import Failure

_LONGEST_ID = 200  # bytes
_VAGUE = {"long", "multi_dim"}  # follow from other traits, such as a layout, more often than they matter


def layer(mode: str) -> str:
    """Faults that show in the cheap compiled modes belong to tracing, whichever backend compiles."""
    return mode if mode == EAGER or uses_inductor(mode) else "compiled"


def telling_traits(family: Family[Any], subject: Subject) -> list[str]:
    traits = family.essence(subject.case)
    return [trait for trait in traits if trait not in _VAGUE] or traits


def finding_id(family: Family[Any], subject: Subject, mode: str, verdict: str, culprits: Sequence[Culprit] = ()) -> str:
    words = [trait.removesuffix("=yes").replace("=", "_") for trait in telling_traits(family, subject)]
    if subject.source.long:  # its id would else be that of the same call in the family that it is built from
        words = [*(f"by_{each.name}" for each in culprits[:1] if f"pass_{each.name}" not in words), *words]
        return as_id("-".join([subject.op, "+".join(subject.operations), layer(mode), verdict, *words]))
    return as_id("-".join(["+".join(subject.operations), layer(mode), verdict, *words]))


def as_id(name: str) -> str:
    """Fit to name a file. A name that has to change gets a hash, so that two never become one."""
    safe = re.sub(r"[^\w.+-]", "_", name).encode()[:_LONGEST_ID].decode(errors="ignore")
    return safe if safe == name else f"{safe}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:6]}"


def title(family: Family[Any], subject: Subject, mode: str, verdict: str, where: Sequence[str] = ()) -> str:
    symptom = {
        "wrong": "is silently wrong",
        "error": "raises",
        "accepted": "accepts an invalid call",
        "hang": "hangs",
        "crash": "crashes",
        "graph-break": "breaks the graph",
        "unsupported": "is refused",
    }[verdict]
    place = {EAGER: "in eager", "compiled": "when compiled"}.get(layer(mode), f"under {mode}")
    place += f" because of {where[0]}" if where else ""
    telling = [each for each in telling_traits(family, subject) if [each.removeprefix("pass=")] != where[:1]]
    traits = ", ".join(dict.fromkeys(map(phrase, telling)))
    text = f"{' then '.join(subject.operations)} {symptom} {place}" + (f" with {traits}" if traits else "")
    return text + (f", even with {subject.patch}" if subject.patch else "")


def of_refusal(refusal: Failure, theirs: Judgement) -> tuple[str, str]:
    """The id and the title for a call that the control does not refuse."""
    op, there = refusal.subject.op, "run" if theirs.is_right else f"are `{theirs.verdict}`"
    name = f"{op}-{layer(refusal.mode)}-refused" + ("" if theirs.is_right else f"-where_{theirs.verdict}")
    return as_id(name), f"{op} refuses calls in {refusal.mode} that {there} on the control build"


def error_pattern(judgement: Judgement) -> str:
    """Words that may be Python's give way to the exception's type and function."""
    error = first_error(judgement.outcome) if judgement.verdict == "error" else None
    words = error["origin"] if error and error["worded_by"] else judgement.signature
    return re.sub(r"([.^$*+?|])", r"\\\1", words) or ("." if judgement.verdict in ("error", "unsupported") else "")


def draft_entry(
    family: Family[Any], name: str, failure: Failure, modes: list[str], plan: Plan, culprits: Sequence[Culprit] = ()
) -> Entry:
    """It groups this run's failures, and the report offers it for known.toml."""
    subject, judgement = failure.subject, failure.judgement
    traits, release = family.essence(subject.case, last_call=True), Version(plan.environment["torch"]).public
    where = [each.name for each in culprits]
    switch = next((dict(each.patch.config) for each in culprits if subject.source.long), {})
    return Entry.model_construct(
        id=name,
        title=title(family, subject, modes[0], judgement.verdict, where),
        cause="Not yet looked into.",
        basis="unspecified",
        ops=[subject.op],
        backends=[make_backend(plan.device, plan.backend).at(subject.world_size).name] if EAGER in modes else [],
        seen_on=[release] if re.fullmatch(r"\d+\.\d+\.\d+", release) else [],
        modes=modes,
        verdicts=[f"wrong {symptom}" for symptom in sorted(judgement.symptoms)] or [judgement.verdict],
        traits=traits,
        error=error_pattern(judgement),
        config=switch,
        where=where,
        family=family.name,
        witness=subject.case,
    )
