"""Whether one case failed in the same way twice, as on two builds of torch."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from harness._judge.compare import compare, unpack
from harness._judge.errors import headline, raised
from harness._judge.verdict import Judgement
from harness._program.forms import Expectation, Expected
from harness._training.account import departures
from harness._worker.wire import PEER_GONE, Raised

_Place = tuple[int, int, str]  # of a value: its rank, round and name
_PATHS_AND_NUMBERS = re.compile(r"(?<![\w)\]])/[^\s'\"]+|0x[0-9a-f]+|-?\d+(\.\d+)?(e[+-]?\d+)?")
_ROUNDINGS = 4  # of a wrong value's own size, which may be far above the one that the allowance was measured on


def same_way(ours: Judgement, theirs: Judgement, expected: Expectation) -> bool:
    """Whether all that is wrong with `ours` is wrong with `theirs` too."""
    if ours.verdict != theirs.verdict:
        return False
    if ours.measures and theirs.measures:
        errors = {(each["step"], each["kind"], each["name"]): each["error"] for each in departures(theirs.measures)}
        off = ((errors.get((e["step"], e["kind"], e["name"])), e) for e in departures(ours.measures))
        return all(error is not None and _close(error, each["error"], each["allowance"]) for error, each in off)
    if ours.mismatches:
        return not _differing(ours, theirs, expected)
    if ours.verdict in ("error", "graph-break"):
        return all(any(_same_error(one, other) for other in _errors(theirs)) for one in _errors(ours))
    return _marks(ours) == _marks(theirs)


def same_place(ours: Judgement, theirs: Judgement) -> bool:
    """For two devices or backends, whose values and words differ: wrong in the same tensors, or raising in the same
    step. Ranks that are out of step hang on one backend, and abort on another."""
    if ours.verdict != theirs.verdict:
        return {ours.verdict, theirs.verdict} == {"hang", "crash"}
    return _spots(ours) <= _spots(theirs)


def _spots(judgement: Judgement) -> set[str]:
    measured = departures(judgement.measures) if judgement.measures else []
    steps = (error["step"] for error in _errors(judgement))
    return {*(each.name for each in judgement.mismatches), *(each["name"] for each in measured), *steps}


def does_not_repeat(ours: Judgement, replays: Sequence[Judgement], expected: Expectation) -> bool:
    """Whether `ours` differs from a replay only in tensors that the replays get wrong in differing ways."""
    wrong = [each for each in replays if each.mismatches]
    pairs = [(one, other) for one in wrong for other in replays if other.verdict in ("pass", "wrong")]
    # A race may spare a rank or a round in any one run.
    unsteady = {name for one, other in pairs for _, _, name in _differing(one, other, expected)}
    left = ({name for _, _, name in _differing(ours, theirs, expected)} for theirs in wrong)
    return bool(ours.mismatches) and any(names <= unsteady for names in left)


def digest(judgement: Judgement) -> str:
    """Equal for two failures of a case only if they are the same to the bit."""
    values = [(place, _seen(judgement, place)) for place in _places(judgement)]
    errors = sorted({(error["origin"], _words(headline(error))) for error in _errors(judgement)})
    measured = departures(judgement.measures) if judgement.measures else []
    return hashlib.sha256(repr((judgement.verdict, values, errors, measured, _marks(judgement))).encode()).hexdigest()


def _close(one: float, other: float, allowance: float) -> bool:
    return repr(one) == repr(other) or abs(one - other) <= 2 * allowance


def _places(judgement: Judgement) -> list[_Place]:
    return [(each.rank, each.round, each.name) for each in judgement.mismatches]


def _seen(judgement: Judgement, place: _Place) -> list[Any]:
    """The value. For a DTensor whose parts do not fit together that is a sentence, and the rank's part follows."""
    (rank, round_, name), outcome = place, judgement.outcome
    value = outcome.replies[rank]["rounds"][round_].get(name)
    return [value, outcome.parts[rank][round_].get(name)] if outcome.parts and isinstance(value, str) else [value]


def _differing(ours: Judgement, theirs: Judgement, expected: Expectation) -> set[_Place]:
    """The values that are wrong in `ours`, and right or otherwise wrong in `theirs`."""

    def agree(place: _Place) -> bool:
        one, other = _seen(ours, place), _seen(theirs, place)
        if one == other:
            return True
        allowed = expected.in_full.at(*place[:2]).get(place[2])
        return len(one) == len(other) and all(_agree(*pair, allowed) for pair in zip(one, other, strict=True))

    both = set(_places(theirs))
    return {place for place in _places(ours) if place not in both or not agree(place)}


def _agree(one: Any, other: Any, allowed: Expected | None) -> bool:
    if not (isinstance(one, Mapping) and isinstance(other, Mapping) and allowed):
        return bool(one == other)
    value = unpack(other)  # type: ignore[arg-type]
    rounds = (allowed.atol or allowed.rtol) and (value.is_floating_point() or value.is_complex())
    rtol = max(allowed.rtol, _ROUNDINGS * torch.finfo(value.dtype).eps) if rounds else 0.0
    return not compare(0, 0, {"": one}, {"": replace(allowed, value=value, rtol=rtol)})


def _errors(judgement: Judgement) -> list[Raised]:
    errors = list(raised(judgement.outcome).values())
    return [error for error in errors if not PEER_GONE.search(error["message"])] or errors


def _same_error(one: Raised, other: Raised) -> bool:
    other_pythons = one["worded_by"] and other["worded_by"] and one["worded_by"] != other["worded_by"]
    return one["origin"] == other["origin"] and bool(other_pythons or _words(headline(one)) == _words(headline(other)))


def _words(message: str) -> str:
    return _PATHS_AND_NUMBERS.sub("#", message)[:200]


def _marks(judgement: Judgement) -> object:
    """Of a crash, its signals. Of a hang, the ranks that wait and the calls that they wait in."""
    outcome = judgement.outcome
    if judgement.verdict == "crash":
        return sorted({str(code) for code in outcome.deaths.values()})
    if judgement.verdict == "hang":
        stacks = ((rank, outcome.logs.get(rank, "").partition("Waiting at:")[2]) for rank in outcome.stuck)
        return [(rank, re.findall(r'File "case\.py", line (\d+)', stack)[-1:]) for rank, stack in stacks]
    return judgement.message
