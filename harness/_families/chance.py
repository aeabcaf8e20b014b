"""Draws from short lists only. Hypothesis mixes constants from loaded modules into wider integers, which would make a
seed's cases depend on what else is imported."""

from collections.abc import Sequence
from functools import cache
from typing import TypeVar

from hypothesis import strategies as st

T = TypeVar("T")

_sampled_from = cache(st.sampled_from)


def one_of(draw: st.DrawFn, items: Sequence[T]) -> T:
    """`items` must be hashable."""
    chosen: T = draw(_sampled_from(items))
    return chosen


def happens(draw: st.DrawFn, chance: float) -> bool:
    return one_of(draw, range(100)) >= 100 * (1 - chance)
