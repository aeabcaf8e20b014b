"""Compiling costs a hundred times an eager call, so choose which of the drawn cases get it."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations

from harness._case import Case
from harness._render.program import Program

_WINDOW = 200  # candidates kept
_PAIR_WEIGHT = 0.03
# What a compiler specialises on, and the ways in which ranks can then come to differ.
_TELLING = ("dtype=", "ndim=", "grad=", "strided", "gaps", "mixed_strides", "odd_layout=", "source=odd_")

Features = dict[tuple[str, ...], float]


@dataclass(frozen=True, eq=False)
class _Candidate:
    case: Case  # not its program, whose tensors may be large
    features: Features
    worth: float


class Selector:
    """Prefers cases whose traits, and pairs of traits, it has chosen least often.

    `blind` marks cases that will probably stop at a refusal or a known fault; they come last. `part` is
    (i, n): of the n items for one operation, each favours other traits, so together they cover more.
    """

    def __init__(self, blind: Callable[[Program], bool], part: tuple[int, int]) -> None:
        self._blind, self._part = blind, part
        self._chosen: Features = {}
        self._last: Features = {}
        self._candidates: list[_Candidate] = []

    def __len__(self) -> int:
        return len(self._candidates)

    def offer(self, program: Program) -> None:
        assert program.case is not None
        traits = sorted(program.traits[-1])
        features: Features = dict.fromkeys(combinations(traits, 2), _PAIR_WEIGHT)
        features |= {(trait,): self._weight(trait) for trait in traits}
        if program.must_reject:  # nothing else about it gets to run
            features = {(trait, "rejected"): 12.0 for trait in traits if trait.startswith("invalid=")}
        worth = (0.15 if self._blind(program) else 1.0) / _cost(program)
        self._candidates.append(_Candidate(program.case, features, worth))
        del self._candidates[:-_WINDOW]

    def take(self) -> Case:
        best = max(self._candidates, key=lambda candidate: candidate.worth * self._novelty(candidate.features))
        self._candidates.remove(best)
        self._last = best.features
        self._count(1.0)
        return best.case

    def wasted(self) -> None:
        """The last case stopped early, so most of its traits are still untried."""
        self._count(-0.6)

    def _count(self, change: float) -> None:
        for feature in self._last:
            self._chosen[feature] = self._chosen.get(feature, 0) + change

    def _weight(self, trait: str) -> float:
        own = zlib.crc32(trait.encode()) % self._part[1] == self._part[0]
        return (1.0 if own else 0.4) * (3.0 if trait.startswith(_TELLING) else 1.0)

    def _novelty(self, features: Features) -> float:
        chosen = self._chosen.get
        return sum(weight / (1 + chosen(feature, 0)) ** 2 for feature, weight in features.items())


def _cost(program: Program) -> float:
    """Roughly the compile time, so that a case does not win just by being long."""
    assert program.case is not None
    options = program.case.options
    resized = options.get("reuse") == "sizes"
    graphs = {"static": 3, "automatic": 3, "dynamic": 1.6}[program.dynamic] if resized else 1
    graphs = max(graphs, 1.3) if program.dynamic == "dynamic" else graphs
    return graphs * (1.3 if "grad" in options else 1) * (0.65 + 0.35 * len(program.case.calls))
