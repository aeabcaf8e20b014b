"""What compiles have cost so far. A run without a budget does not look, so that its cases are always the same."""

from collections import Counter
from collections.abc import Collection

from harness._families.subject import Subject
from harness._weights import FURTHER_CALL


def size_of(subject: Subject) -> float:
    """What a compile's cost is expected to grow with, before any is measured."""
    return subject.source.graphs * (1 + FURTHER_CALL * (len(subject.traits) - 1))


class Costs:
    def __init__(self) -> None:
        self._seconds: dict[tuple[str, str], float] = {}  # for each unit of size, summed by mode and trait; "" is any
        self._cases: Counter[tuple[str, str]] = Counter()

    def record(self, traits: Collection[str], size: float, mode: str, seconds: float) -> None:
        for key in ((mode, trait) for trait in ("", *traits)):
            self._seconds[key] = self._seconds.get(key, 0.0) + seconds / size
            self._cases[key] += 1

    def estimate(self, traits: Collection[str], size: float, mode: str) -> float:
        """Its slowest trait decides. Each starts with one case at the mode's mean, so one outlier cannot ban it."""
        if not self._cases[mode, ""]:
            return size
        mean = self._seconds[mode, ""] / self._cases[mode, ""]
        means = ((mean + self._seconds.get((mode, t), 0.0)) / (1 + self._cases[mode, t]) for t in traits)
        return size * max(means, default=mean)
