"""Reads the errors that ranks raised: their root cause, and whether anyone meant them."""

import re

from harness._worker.outcome import Outcome
from harness._worker.wire import PEER_GONE, Raised

# What broken code raises, also when Dynamo wraps it. No check of an argument or a capability raises these.
_BROKEN_CODE = (
    r"\b(?:Name|UnboundLocal|Attribute|Key|Index|ZeroDivision|Overflow|Recursion|Import|ModuleNotFound|Syntax|System)"
    r"Error[:(]|\b(?:StopIteration|SystemExit)[:(]"
)
# A repro script carries this pattern too.
ACCIDENT = (
    rf"{_BROKEN_CODE}|INTERNAL ASSERT|InternalTorchDynamoError|[Tt]imed out|{PEER_GONE.pattern}|values to unpack"
    r"|unexpected keyword|positional argument|multiple values for|incompatible function arg|invalid combination of arg"
    r"|unsupported operand|not supported between|' object (?:is not|cannot be|does not)|has no len\("
)


def raised(outcome: Outcome) -> dict[int, Raised]:
    """By rank, causes first: a lost peer is only a symptom, and after Dynamo gives up nothing else counts."""
    errors = [(rank, reply["error"]) for rank, reply in sorted(outcome.replies.items()) if reply["status"] == "raised"]
    return dict(sorted(errors, key=lambda e: (bool(PEER_GONE.search(e[1]["message"])), not e[1]["from_tracing"])))


def first_error(outcome: Outcome) -> Raised | None:
    return next(iter(raised(outcome).values()), None)


def full_text(error: Raised) -> str:
    return f"{error['type']}: {error['message']}"


def is_deliberate(error: Raised) -> bool:
    return not error["from_tracing"] and not re.search(ACCIDENT, full_text(error))


def is_broken_code(error: Raised) -> bool:
    return bool(re.match(_BROKEN_CODE, headline(error)))


def headline(error: Raised) -> str:
    """One line with the root cause, out of the pages that Dynamo wraps around it."""
    text = error["message"].strip()
    if inner := re.search(r"(?:: got |raised exception )(\w+)\(\[?(.*)", text):
        return f"{inner[1]}: {inner[2].rstrip(')]').strip(chr(34) + chr(39))}"[:400]
    lines = [line.strip() for line in text.splitlines() if line.strip()] or [""]
    if lines[0].endswith("raised:") and len(lines) > 1:
        return lines[1][:400]
    context = re.search(r"Developer debug context: (.+)", text) if error["from_tracing"] else None
    return f"{error['type']}: {lines[0]}{f' ({context[1]})' if context else ''}"[:400]
