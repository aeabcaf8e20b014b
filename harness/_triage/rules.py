"""How a faulty step of DTensor's is named, and the entries that are drafted for it."""

import re
from collections.abc import Iterable
from dataclasses import replace

from harness._families.dtensor.audit import Step
from harness._judge.errors import first_error
from harness._known.entries import Entry
from harness._patterns import all_hold
from harness._triage.identity import as_id
from harness._trials.failure import Failure
from harness._worker.wire import DECOMPOSITION, REDISTRIBUTE

_FEWEST_LETTERS = 16
_HARMS = {
    "value": "gives wrong values",
    "misfit": "gives a wrong shape, dtype or layout",
    "copy": "copies where a view is due, so a write is lost,",
    "disagree": "is placed in different ways by the ranks",
    "raises": "raises",
    "stalls": "hangs or crashes",
}
_OPERANDS = {  # a step goes by the first that it has
    "partial": "a Partial operand",
    "masked": "a masked Partial operand",
    "strided": "strided shards",
    "uneven": "uneven shards",
    "shard": "a sharded operand",
    "replicate": "replicated operands",
}
# One function serves all pointwise ops, by separate lists of those that are linear and those that are monotonic.
_PARTIALS_ALIKE = ("placed=partial_sum|placed=partial_avg", "placed=partial_max|placed=partial_min")


def operands(step: Step, key: str = "placed") -> str:
    return next((kind for kind in _OPERANDS if f"{key}={kind}" in step.traits), "replicate")


def _move(step: Step) -> dict[str, str]:
    """What a redistribution is from and to: each pair has code of its own."""
    keys = [key for key in ("first", "gives") if any(trait.startswith(f"{key}=") for trait in step.traits)]
    return {key: operands(step, key).replace("uneven", "shard") for key in keys if step.op == REDISTRIBUTE}


def finding_id(step: Step) -> str:
    parts = ["dtensor", step.op.removeprefix("aten.").strip("_"), step.harm, "_to_".join(_move(step).values())]
    return as_id("-".join(filter(None, parts)))


def words(failure: Failure) -> str:
    """A pattern for an error's own words, whichever op it names. Empty if they are too few to tell it by."""
    if (error := first_error(failure.judgement.outcome)) and error["worded_by"]:
        return ""
    message = re.sub(r"\baten[.:][\w.:]+", "0", failure.judgement.message)
    signature = replace(failure.judgement, message=message).signature
    return re.sub(r"([.^$*+?|])", r"\\\1", signature) if len(signature) >= _FEWEST_LETTERS else ""


def title(step: Step, failure: Failure) -> str:
    return f"{step.op} {_HARMS[step.harm]} on {_OPERANDS[operands(step)]}, as in {failure.subject.op}"


def narrowed(entry: Entry, step: Step, failure: Failure) -> Entry:
    """A draft of the case's entry, for its step."""
    traits = [f"harm={step.harm}", f"placed={operands(step)}"]
    own = {"title": title(step, failure), "ops": ["dtensor.*"], "traits": []}
    verdicts = list(dict.fromkeys([*entry.bare_verdicts, *(() if step.harm in ("raises", "stalls") else ["wrong"])]))
    own["error"] = words(failure) or entry.error
    return entry.model_copy(update=own | {"where": [step.op], "step": traits, "verdicts": verdicts, "backends": []})


def grouping(entry: Entry, step: Step, failure: Failure) -> list[Entry]:
    """Drafts for this harm: by the same op, by its rule on such operands, and as an error in the same words."""

    def draft(where: str, traits: Iterable[str] = (), error: str = ".") -> Entry:
        return entry.model_copy(update={"where": [where], "step": [f"harm={step.harm}", *traits], "error": error})

    drafts = [draft(step.op, (f"{key}={kind}" for key, kind in _move(step).items()))]
    # Hundreds of ops are decomposed, and their errors come from their own kernels.
    if step.op != REDISTRIBUTE and (step.rule, step.harm) != (DECOMPOSITION, "raises"):
        alike = [each for each in _PARTIALS_ALIKE if all_hold([each], step.traits)]
        drafts.append(draft(step.rule, alike or [f"placed={operands(step)}"]))
    if step.harm == "raises" and words(failure):
        drafts.append(draft("*", error=words(failure)))
    return drafts
