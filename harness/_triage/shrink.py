"""Shrinks a failing case by its family's edits.

Hypothesis's shrinker takes hundreds of runs, and here a run can cost a compile. This one takes a few dozen.
"""

from collections.abc import Callable, Sequence
from typing import Any

from harness._families.base import Family
from harness._families.subject import Subject

StillFails = Callable[[Subject], bool]


def reduce(family: Family[Any], subject: Subject, still_fails: StillFails) -> Subject:
    """Take out all that the fault does not need."""
    return _descend(family, subject, still_fails, family.smaller)


def canonicalize(family: Family[Any], subject: Subject, still_fails: StillFails) -> Subject:
    """Swap what remains for the simplest alternatives that fail too, which gives findings stable ids."""
    return _descend(family, subject, still_fails, lambda case: [*family.plainer(case), *family.smaller(case)])


def _descend(family: Family[Any], best: Subject, fails: StillFails, edits: Callable[[Any], Sequence[Any]]) -> Subject:
    """After a success it goes on from the same place in the new list: the edits before it have just been no use."""
    visited, cases, at, misses = {best.id}, edits(best.case), 0, 0
    while misses < len(cases):
        at %= len(cases)
        other = next(family.others(best, [cases[at]]), None)
        if other and other.id not in visited and fails(other):
            visited.add(other.id)
            best, cases, misses = other, edits(other.case), 0
        else:
            at, misses = at + 1, misses + 1
    return best
