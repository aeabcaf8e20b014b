"""How a faulty step of DTensor's is named, and how entries describe it."""

import re
from dataclasses import replace
from fnmatch import fnmatchcase

from harness._families.dtensor.audit import Step
from harness._modes import EAGER
from harness._patterns import all_hold
from harness._triage.failure import Failure
from harness._triage.identity import as_id
from harness._triage.known import Entry
from harness._worker.wire import DECOMPOSITION

_FEWEST_LETTERS = 16
_HARMS = {
    "value": "gives wrong values",
    "misfit": "gives a wrong shape, dtype or layout",
    "copy": "copies where a view is due, so a write is lost,",
    "disagree": "is placed in different ways by the ranks",
    "raises": "raises",
    "stalls": "hangs or crashes",
}
_OPERANDS = {  # the first that a step has names its finding
    "partial": "a Partial operand",
    "masked": "a masked Partial operand",
    "strided": "strided shards",
    "uneven": "uneven shards",
    "shard": "a sharded operand",
    "replicate": "replicated operands",
}


def covers(entry: Entry, step: Step, failure: Failure) -> bool:
    named = any(fnmatchcase(name, glob) for name in (step.op, step.rule) for glob in entry.where)
    if not (named and entry.covers_mode(EAGER) and all_hold(entry.step, step.traits)):
        return False
    if not entry.covers_calls(failure.subject.traits):
        return False
    if step.harm == "raises":
        return "error" in entry.verdicts and bool(re.search(entry.error, failure.judgement.detail))
    return (failure.judgement.verdict if step.harm == "stalls" else "wrong") in entry.verdicts


def operands(step: Step) -> str:
    return next((kind for kind in _OPERANDS if f"placed={kind}" in step.traits), "replicate")


def finding_id(step: Step) -> str:
    return as_id("-".join(["dtensor", step.op.removeprefix("aten.").strip("_"), step.harm, operands(step)]))


def words(failure: Failure) -> str:
    """A pattern for an error's own words, whichever op it names. Empty if they are too few to tell it by."""
    message = re.sub(r"\baten[.:][\w.:]+", "0", failure.judgement.message)
    signature = replace(failure.judgement, message=message).signature
    return re.sub(r"([.^$*+?|])", r"\\\1", signature) if len(signature) >= _FEWEST_LETTERS else ""


def title(step: Step, failure: Failure) -> str:
    return f"{step.op} {_HARMS[step.harm]} on {_OPERANDS[operands(step)]}, as in {failure.subject.op}"


def narrowed(entry: Entry, step: Step, failure: Failure) -> Entry:
    """A draft of the case's entry, for its step."""
    traits = [f"harm={step.harm}", f"placed={operands(step)}"]
    own = {"title": title(step, failure), "ops": ["dtensor.*"], "traits": [], "trigger": [], "symptoms": []}
    verdicts = entry.verdicts if step.harm in ("raises", "stalls") else list(dict.fromkeys([*entry.verdicts, "wrong"]))
    own["error"] = words(failure) or entry.error
    return entry.model_copy(update=own | {"where": [step.op], "step": traits, "verdicts": verdicts, "backends": []})


def grouping(entry: Entry, step: Step, failure: Failure) -> list[Entry]:
    """Drafts that take in whatever else this step's rule does to such operands, and any error in the same words."""
    traits = [f"harm={step.harm}", f"placed={operands(step)}"]
    # Hundreds of ops are decomposed, and their errors come from their own kernels.
    where = step.op if (step.rule, step.harm) == (DECOMPOSITION, "raises") else step.rule
    drafts = [entry.model_copy(update={"where": [where], "step": traits, "error": "."})]
    if step.harm == "raises" and words(failure):
        drafts.append(entry.model_copy(update={"where": ["*"], "step": traits[:1], "error": words(failure)}))
    return drafts
