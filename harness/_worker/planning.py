"""Stops a drawn case whose placements DTensor would take minutes to choose.

For an op with no rule of its own it tries every placement of every operand through a decomposition, which on two
dimensions can be millions. The limit is a count, so that a case gets the same verdict on any machine.
"""

import sys
from typing import Any

_MOST_PLACINGS = 5000  # of a tensor, while it weighs them: about a second's worth
_REPEATS = 4  # when a program is compiled or recorded
GAVE_UP = "DTensor weighs too many placements for the search to wait"


class TooManyStrategies(BaseException):
    """DTensor would catch an Exception, and go on."""


class PlanningLimit:
    def __init__(self) -> None:
        self._left: int | None = None
        self._asked_at: int | None = None
        self._installed = False

    def start(self, on: bool, *, repeats: bool) -> None:
        self._left = _MOST_PLACINGS * (_REPEATS if repeats else 1) if on else None
        placing = getattr(sys.modules.get("torch.distributed.tensor._dtensor_spec"), "DTensorSpec", None)
        if on and placing and not self._installed:
            self._installed, make = True, placing.__init__

            def counting(*arguments: Any, **keywords: Any) -> None:
                self._count()
                make(*arguments, **keywords)

            placing.__init__ = counting

    def has_advanced(self) -> bool:
        """Since this was last asked. Such time counts towards no deadline, as it is bounded here."""
        before, self._asked_at = self._asked_at, self._left
        return None not in (before, self._left) and before != self._left

    def _count(self) -> None:
        if self._left is not None:
            self._left -= 1
            if self._left < 0:
                raise TooManyStrategies(GAVE_UP)


PLANNING = PlanningLimit()  # one, as there is one DTensor in the process
