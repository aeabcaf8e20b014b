"""Brings a new failure down to its smallest case, in the cheapest mode that shows it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from harness._families.base import Family
from harness._families.subject import Subject
from harness._modes import EAGER, MODES
from harness._triage import shrink
from harness._triage.clock import Clock
from harness._trials.executor import Executor
from harness._trials.failure import MOST_TRIES, Failure, hit_rate, tries_for

_MOST_SLOW_TRIALS = 8
OUT_OF_STEP = ("hang", "wrong", "crash")  # what ranks that issue different collectives can come to


@dataclass(frozen=True)
class Minimized:
    failure: Failure
    reduced: Failure | None  # with removals only, and so still like the case that was drawn; None if not shrunk
    hit_rate: float
    tries: int
    any_operation: bool = False  # the operation turned out not to matter


class Minimizer:
    def __init__(
        self,
        executor: Executor,
        family: Family[Any],
        cheap_modes: Sequence[str],
        is_another: Callable[[Failure], bool],
        clock: Clock,
    ) -> None:
        self._executor, self._family, self._cheap_modes = executor, family, cheap_modes
        self._is_another, self._clock = is_another, clock

    def minimize(self, seen: Failure) -> Minimized:
        self._executor.pool.refresh()
        rate = 1.0 if (hurried := self._comes_again(seen)) else hit_rate(seen, self._executor.trial)
        tries = min(MOST_TRIES, tries_for(rate))
        # A long program is tried in cheaper modes once it is short.
        failure, reduced, general = seen if seen.subject.source.long else self._cheapest(seen, tries), None, None
        if rate > 1 / MOST_TRIES:
            reduced, failure = self._shrink(failure, tries)
            if general := self._in_typical_operation(failure, tries):
                _, failure = self._shrink(general, tries)
            failure = self._cheapest(failure, tries)
        if failure.judgement is not seen.judgement and failure.judgement.verdict in ("hang", "crash"):
            confirmed = self._executor.repeat(failure.subject, failure.mode, tries)
            if not failure.judgement.resembles(confirmed):  # a hasty trial misled the shrinker
                return Minimized(seen, None, rate, tries)
            failure = replace(failure, judgement=confirmed)
        if hurried and reduced and failure.judgement.verdict == "wrong":
            rate = hit_rate(failure, self._executor.trial)
            tries = min(MOST_TRIES, tries_for(rate))
        return Minimized(failure, reduced, rate, tries, any_operation=general is not None)

    def _try(self, subject: Subject, like: Failure, tries: int) -> Failure:
        return Failure(subject, like.mode, self._executor.repeat(subject, like.mode, tries, rigour=like.rigour))

    def _in_typical_operation(self, failure: Failure, tries: int) -> Failure | None:
        """The same failure with the typical operation in every place, if its cause is not in the operation: an error
        from code that many share, or ranks that fall out of step in a program of several."""
        subject, judgement = failure.subject, failure.judgement
        out_of_step = len(subject.traits) > 1 and judgement.verdict in OUT_OF_STEP
        if not (out_of_step or (judgement.verdict == "error" and judgement.where)):
            return None
        typical = self._family.typical(subject.case)
        if (general := next(self._family.others(subject, typical), None)) is None:
            return failure if subject.case in typical and out_of_step else None
        found = self._try(general, failure, tries)
        other = found.judgement
        same_error = (other.verdict, other.where, other.signature) == ("error", judgement.where, judgement.signature)
        alike = other.verdict in OUT_OF_STEP if out_of_step else same_error
        return found if alike and not self._is_another(found) else None

    def _comes_again(self, failure: Failure) -> bool:
        """Whether it fails in the same words on fresh workers. Where trials are slow or findings many, its rate is
        then measured only once the case is short."""
        if not (failure.subject.source.long or self._family.audited) or failure.judgement.verdict == "hang":
            return False
        again = self._executor.trial(failure.subject, failure.mode, rigour="once")
        return failure.judgement.resembles(again) and (
            again.verdict != "wrong" or again.message == failure.judgement.message
        )

    def _cheapest(self, failure: Failure, tries: int) -> Failure:
        costlier = ["inductor"] if failure.mode.startswith("inductor_") else []
        for mode in (*self._cheap_modes, *costlier):
            if MODES.index(mode) >= MODES.index(failure.mode):
                break
            cheaper = Failure(
                failure.subject, mode, self._executor.repeat(failure.subject, mode, tries, rigour=failure.rigour)
            )
            if failure.judgement.resembles(cheaper.judgement) and not self._is_another(cheaper):
                return cheaper
        return failure

    def _shrink(self, failure: Failure, tries: int) -> tuple[Failure, Failure]:
        """The failure with only removals made, and then in its canonical form.

        Slipping into another fault would lose this one. Ruling that out at each step takes more compiles than the
        step, so a long program goes without, unless it does end in one.
        """
        if failure.subject.source.long:
            shrunk = self._descend(failure, tries, lambda _: False)
            if shrunk[1] is failure or not self._is_another(shrunk[1]):
                return shrunk
        return self._descend(failure, tries, self._is_another)

    def _descend(self, failure: Failure, tries: int, is_another: Callable[[Failure], bool]) -> tuple[Failure, Failure]:
        tried: dict[str, Failure | None] = {failure.subject.id: failure}
        # DTensor has hundreds of faults, and a case of its family starts out small.
        slow = failure.mode != EAGER or failure.judgement.verdict in ("hang", "crash")
        most = _MOST_SLOW_TRIALS if slow and self._family.audited else math.inf
        harmless: list[frozenset[object]] = []

        def still_fails(subject: Subject) -> bool:
            ingredients = self._family.ingredients(subject.case)
            if ingredients is not None and any(ingredients <= each for each in harmless):
                return False
            if subject.id not in tried and self._clock.may_shrink() and len(tried) <= most:
                found = self._try(subject, failure, tries)
                harmless.extend([ingredients] if ingredients and found.judgement.verdict == "pass" else [])
                alike = _alike(failure, found) and not is_another(found)
                tried[subject.id] = found if alike else None
            return bool(tried.get(subject.id))

        judgement, start = failure.judgement, failure.subject
        suspects = judgement.mismatches[0].makers if judgement.mismatches else ()
        # A pass that raised has not fired.
        fired = judgement.outcome.fired if judgement.verdict == "wrong" else dict(start.source.passes)
        shortcuts = self._family.others(start, self._family.around(start.case, suspects, fired))
        smaller = shrink.reduce(self._family, next(filter(still_fails, shortcuts), start), still_fails)
        plain = shrink.canonicalize(self._family, smaller, still_fails)
        plain = next(filter(still_fails, self._family.others(plain, self._family.at_full_cost(plain.case))), plain)
        reduced, canonical = tried[smaller.id], tried[plain.id]
        assert reduced and canonical
        return reduced, canonical


def _alike(failure: Failure, other: Failure) -> bool:
    """Ranks that fall out of step hang or crash as the sizes of their collectives happen to meet."""
    verdicts = {failure.judgement.verdict, other.judgement.verdict}
    return failure.judgement.resembles(other.judgement) or (
        failure.subject.source.long and verdicts == {"hang", "crash"}
    )
