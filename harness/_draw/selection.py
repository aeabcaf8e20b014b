"""Compiling costs a hundred times an eager call, so choose which of the drawn cases get it."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import combinations

from harness._render.program import Program

_WINDOW = 120  # candidates kept


class Selector:
    """Prefers cases whose traits, and pairs of traits, it has chosen least often.

    `blind` marks cases that will probably stop at a refusal or a known fault; they come last.
    """

    def __init__(self, blind: Callable[[Program], bool]) -> None:
        self._blind = blind
        self._chosen: Counter[tuple[str, ...]] = Counter()
        self._candidates: list[tuple[Program, float, list[tuple[str, ...]]]] = []

    def __len__(self) -> int:
        return len(self._candidates)

    def offer(self, programs: Sequence[Program]) -> None:
        for program in programs:
            traits = sorted(program.traits[-1])
            worth = (0.15 if self._blind(program) else 1.0) / _cost(program)
            self._candidates.append((program, worth, [*((trait,) for trait in traits), *combinations(traits, 2)]))
        del self._candidates[:-_WINDOW]

    def take(self) -> Program:
        scores = [worth * self._novelty(features) for _, worth, features in self._candidates]
        program, _, features = self._candidates.pop(scores.index(max(scores)))
        self._chosen.update(features)
        return program

    def _novelty(self, features: list[tuple[str, ...]]) -> float:
        return sum((1 if len(feature) == 1 else 0.05) / (1 + self._chosen[feature]) ** 2 for feature in features)


def _cost(program: Program) -> float:
    """Roughly the compile time, so that a case does not win just by being long."""
    assert program.case is not None
    options = program.case.options
    resized = options.get("reuse") == "sizes"
    graphs = {"static": 3, "automatic": 2.5, "dynamic": 1.5}[program.dynamic] if resized else 1
    return graphs * (1.3 if "grad" in options else 1) * (0.75 + 0.25 * len(program.case.calls))
