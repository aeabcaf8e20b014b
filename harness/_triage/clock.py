"""How much time a run has left for triage."""

import time

from harness._settings import Plan

_OVERRUN = 1.05  # of the budget, to finish the finding in hand
_THOROUGH_SHARE = 0.05  # of the budget
_THOROUGH_FINDINGS = 10  # without one


class Clock:
    def __init__(self, plan: Plan) -> None:
        self._started, self._budget = plan.started, plan.budget
        self._allowed = plan.budget or plan.limit
        self.triage_seconds = 0.0
        self.findings = 0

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
