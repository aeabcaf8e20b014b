"""Named choices: drawn once by the search, then read back from the case."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar, cast

from harness._case import Option

T = TypeVar("T", bound=Option)

# (option name, alternatives, chance of leaving the default) -> the alternative to take
Picker = Callable[[str, Sequence[Option], float], Option]


class Inapplicable(Exception):
    """These choices do not add up to a program with one exact, documented result."""


class Choices:
    """The options of one call or case. The first alternative is the default and is not stored.

    A stored option that is no longer on offer falls back to the default, so any edit of a case
    renders again. That is what lets the shrinker work on plain data.
    """

    def __init__(self, stored: Mapping[str, Option], pick: Picker | None = None) -> None:
        self._stored = stored
        self._pick = pick
        self.offered: dict[str, Sequence[Option]] = {}
        self.taken: dict[str, Option] = {}

    def choose(self, name: str, alternatives: Sequence[T], chance: float = 0.5) -> T:
        if name not in self.offered:
            self.offered[name] = alternatives
            value = self._stored.get(name, alternatives[0])
            if self._pick and len(alternatives) > 1:
                value = self._pick(name, alternatives, chance)
            if value in alternatives[1:]:
                self.taken[name] = value
        value = self.taken.get(name, self.offered[name][0])
        return cast(T, value if value in alternatives else alternatives[0])

    def flag(self, name: str, chance: float) -> bool:
        return self.choose(name, ("no", "yes"), chance) == "yes"
