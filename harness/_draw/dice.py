"""Hypothesis's draws, tilted towards what an item has not tried yet."""

from collections.abc import Sequence
from functools import cache
from typing import TypeVar

from hypothesis import strategies as st

T = TypeVar("T")

Tried = set[tuple[str, object]]  # choices, and the alternatives that they went to

_EAGERNESS = 0.2  # the least chance of a choice that still has an untried alternative


class Dice:
    """Every draw is an index below 100: Hypothesis mixes larger constants from loaded modules into its
    integers, which would make a seed's cases depend on what else is imported."""

    def __init__(self, draw: st.DrawFn, tried: Tried) -> None:
        self._draw, self._tried = draw, tried
        self.made = Tried()

    def one_of(self, items: Sequence[T]) -> T:
        return items[self._draw(_index(len(items)))] if len(items) > 1 else items[0]

    def chance(self, probability: float) -> bool:
        return self._draw(_index(50)) >= 50 * (1 - min(probability, 0.95))

    def untried_first(self, name: str, items: Sequence[T]) -> T:
        chosen = self.one_of(self._untried(name, items) or items)
        self.made.add((name, chosen))
        return chosen

    def maybe(self, name: str, items: Sequence[T], probability: float) -> T | None:
        if items and self.chance(max(probability, _EAGERNESS) if self._untried(name, items) else probability):
            return self.untried_first(name, items)
        return None

    def _untried(self, name: str, items: Sequence[T]) -> list[T]:
        return [item for item in items if (name, item) not in self._tried]


@cache
def _index(count: int) -> st.SearchStrategy[int]:
    return st.sampled_from(range(count))
