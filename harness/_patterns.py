"""Patterns, by which entries and capability tables select the traits of a call."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase


def holds(pattern: str, traits: Collection[str]) -> bool:
    """A pattern is a glob; `a|b` takes either, and a leading `!` negates the whole."""
    if pattern.startswith("!"):
        return not holds(pattern[1:], traits)
    return any(
        any(fnmatchcase(trait, glob) for trait in traits) if "*" in glob else glob in traits
        for glob in pattern.split("|")
    )


def all_hold(patterns: Iterable[str], traits: Collection[str]) -> bool:
    return all(holds(pattern, traits) for pattern in patterns)
