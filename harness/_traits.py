"""Traits are short facts about a call, such as `form=stack` or `empty`. Patterns select by them."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from harness._case import COMPILED_FOR, Option


def option_trait(name: str, value: Option) -> str:
    """Numbers count by sign only, so that `dim=-1` and `dim=-2` are one trait."""
    if name == COMPILED_FOR:
        return f"{name}=another"
    if isinstance(value, int):
        return f"{name}={'negative' if value < 0 else 'positive'}"
    return f"{name}={value}"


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
