"""A case that failed in a mode, and how often it does."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from harness._families.subject import Subject
from harness._judge.verdict import Judgement
from harness._trials.executor import Rigour

MOST_TRIES = 30


@dataclass(frozen=True)
class Failure:
    subject: Subject
    mode: str
    judgement: Judgement

    @property
    def rigour(self) -> Rigour:
        """For trials that look for this failure in other cases or modes."""
        return "hasty" if self.judgement.verdict == "hang" else "once"


def hit_rate(failure: Failure, trial: Callable[..., Judgement]) -> float:
    """Counts the failure itself, so a wrong value seen once stays a finding."""
    if failure.judgement.verdict == "hang":
        return 1.0  # confirmed already, and each try costs a timeout
    rigour = failure.rigour if failure.judgement.verdict == "crash" else "sure"  # a stray death is no miss
    hits = tries = 1
    while tries < (4 if hits == tries else MOST_TRIES):
        again = trial(failure.subject, failure.mode, rigour=rigour)
        hits, tries = hits + failure.judgement.resembles(again), tries + 1
    return hits / tries


def tries_for(hit_rate: float) -> int:
    """Enough runs to miss the fault about once in a hundred times."""
    return 1 if hit_rate >= 1 else math.ceil(math.log(0.01) / math.log(1 - min(hit_rate, 0.5)))
