"""What compiles have cost so far. A run without a budget does not look, so that its cases are always the same."""

from collections import Counter
from collections.abc import Collection


class Costs:
    def __init__(self) -> None:
        self._seconds: dict[tuple[str, str], float] = {}  # for each graph, summed by mode and trait; "" is any
        self._cases: Counter[tuple[str, str]] = Counter()

    def record(self, traits: Collection[str], graphs: int, mode: str, seconds: float) -> None:
        for key in ((mode, trait) for trait in ("", *traits)):
            self._seconds[key] = self._seconds.get(key, 0.0) + seconds / graphs
            self._cases[key] += 1

    def estimate(self, traits: Collection[str], graphs: int, mode: str) -> float:
        """Its slowest trait decides. Each starts with one case at the mode's mean, so one outlier cannot ban it."""
        if not self._cases[mode, ""]:
            return graphs
        mean = self._seconds[mode, ""] / self._cases[mode, ""]
        means = ((mean + self._seconds.get((mode, t), 0.0)) / (1 + self._cases[mode, t]) for t in traits)
        return graphs * max(means, default=mean)
