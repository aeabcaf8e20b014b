"""How much time a run has left for triage."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from harness._settings import Plan

_OVERRUN = 1.05  # of the budget, to finish the finding in hand
_TRIAGE_SHARE = 0.5  # of the budget, or of the quick profile's limit
_BRIEF_SECONDS = 10  # to shrink a fault after that: enough for most that show in eager
_THOROUGH_SHARE = 0.05  # of the budget
_THOROUGH_FINDINGS = 10  # without one


class Clock:
    def __init__(self, plan: Plan) -> None:
        self._started, self._budget = plan.started, plan.budget
        self._allowed = plan.budget or plan.limit
        self.triage_seconds = 0.0
        self.findings = 0
        self._triage_began = 0.0

    @contextmanager
    def triage(self) -> Iterator[None]:
        self._triage_began = time.monotonic()
        yield
        self.triage_seconds += time.monotonic() - self._triage_began

    def may_shrink(self) -> bool:
        """The fault in hand has what is left of triage's share, or a few seconds if that is more."""
        if self._allowed is None:
            return True
        left = max(_BRIEF_SECONDS, _TRIAGE_SHARE * self._allowed - self.triage_seconds)
        return time.monotonic() - self._triage_began < left and not self.out_of_time()

    def searching(self) -> float:
        """Stands still during triage: an item that finds faults must not search less for it."""
        return time.monotonic() - self.triage_seconds

    def out_of_time(self) -> bool:
        return self._allowed is not None and time.time() > self._started + _OVERRUN * self._allowed

    def short_of_time(self) -> bool:
        """Then triage leaves out the costly layers above the first that fails."""
        if self._budget is None:
            return self.findings >= _THOROUGH_FINDINGS
        return self.triage_seconds > _THOROUGH_SHARE * self._budget
