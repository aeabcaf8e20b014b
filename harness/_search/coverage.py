"""What has run of one operation in each mode, and so what another case would add."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from itertools import combinations
from random import Random

from harness._families.base import Space
from harness._families.subject import Subject
from harness._judge.verdict import Judgement
from harness._modes import EAGER
from harness._program.traits import option_trait
from harness._store.records import Reach
from harness._weights import AIMED_AT, ATTEMPTS, DOOMED, FOCUS, ORDINARY, OTHERS_PART, PAIR, RARE


def counts(subject: Subject, mode: str, judgement: Judgement) -> bool:
    """Whether it could have shown a fault: it is valid and not empty, and its values were compared in this mode."""
    fell_back = mode != EAGER and judgement.broke_graph and not subject.source.breaks_graph
    return subject.telling and judgement.verdict in ("pass", "wrong") and not fell_back


class Coverage:
    """`part` is (i, n): n items that cannot know of each other divide the goals, and this is the i-th.

    In a `scarce` mode each item has a compile or two, and all would spend them on the same dense mix of options.
    """

    def __init__(self, op: str, part: tuple[int, int] = (0, 1), scarce: Collection[str] = ()) -> None:
        self._op, self._part, self._scarce = op, part, scarce
        self._goals: dict[str, float] = {}
        self._needs: dict[str, frozenset[str]] = {}  # by goal: what all the cases that offered it have had
        self._covered: dict[str, set[str]] = defaultdict(set)  # by mode, as all below
        self._pairs: dict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
        self._attempts: dict[str, Counter[str]] = defaultdict(Counter)
        self._hopeful: dict[str, set[str]] = defaultdict(set)  # seen in a case that nothing is expected to stop
        self._doomed: dict[str, Counter[str]] = defaultdict(Counter)
        self._obstacles: dict[str, str] = {}

    def offer(self, subject: Subject, space: Space) -> None:
        offered = {**{option_trait("dtype", dtype): ORDINARY for dtype in space.dtypes}, **subject.goals}
        self._goals |= {goal: offered[goal] for goal in offered.keys() - self._goals.keys() if space.runnable(goal)}
        for goal in subject.goals if subject.telling else ():
            self._needs[goal] = self._needs.get(goal, subject.covers) & subject.covers

    def foresee(self, traits: frozenset[str], mode: str, obstacle: str) -> None:
        """Learn what is expected to stop a candidate, if anything is. A trait that dooms others takes all the blame."""
        if not obstacle:
            self._hopeful[mode] |= traits
        elif traits.isdisjoint(self._hopeless(mode)):
            self._doomed[mode].update(traits)
            self._obstacles = dict.fromkeys(traits & self._hopeless(mode), obstacle) | self._obstacles

    def record(self, subject: Subject, mode: str, judgement: Judgement | None, tried: Collection[str] = ()) -> None:
        """One fault hides what else a case would show, so only a pass covers. `tried` are the traits it was run for."""
        if judgement and judgement.verdict == "pass":
            self._covered[mode] |= subject.covers
            self._pairs[mode].update(_pairs(subject.covers))
            return
        self._attempts[mode].update(tried or subject.covers)
        if judgement and mode != EAGER:
            self._obstacles |= dict.fromkeys(tried, f"{judgement.verdict} in {mode}")

    def is_untried(self, traits: frozenset[str], mode: str) -> bool:
        return any(trait not in self._covered[mode] and not self._attempts[mode][trait] for trait in traits)

    def suspects(self, traits: frozenset[str], mode: str) -> frozenset[str]:
        """Those that may be what dooms a case."""
        return traits - self._hopeful[mode]

    def wanted(self, mode: str) -> dict[str, float]:
        """The goals to aim at, with their worth. Rare ones get their turn when few ordinary ones are left."""
        hopeless = self._hopeless(mode)
        lacking = {t: worth for t, worth in self._worths(mode) if self._attempts[mode][t] < ATTEMPTS}
        least = min(sorted((lacking[t] for t in lacking.keys() - hopeless), reverse=True)[:AIMED_AT], default=0.0)
        aimed = [trait for trait, worth in lacking.items() if worth >= least and trait not in hopeless]
        if mode in self._scarce:
            aimed = Random(f"{self._op} {self._part}").sample(aimed, min(len(aimed), FOCUS))
        return {trait: lacking[trait] for trait in aimed}

    def aims(self, mode: str) -> set[str]:
        """What draws should favour: the wanted goals, and the traits without which they are not on offer."""
        return {trait for goal in self.wanted(mode) for trait in (goal, *self._needs.get(goal, ()))}

    def gain(self, traits: frozenset[str], mode: str, wanted: dict[str, float], *, doomed: bool) -> float:
        if doomed:
            new = sorted(self.suspects(traits, mode) - self._covered[mode])
            return DOOMED * sum(self._goals.get(trait, 0.0) / (1 + self._attempts[mode][trait]) ** 2 for trait in new)
        pairs, tried = self._pairs[mode], self._attempts[mode]
        # A trait that is no goal follows from options, as `strided` does. It may take two of them.
        new = sorted(traits - self._covered[mode])
        derived = {t: RARE / (1 + tried[t]) ** 2 for t in new if t not in self._goals and mode not in self._scarce}
        worths = (wanted.get(trait) or derived.get(trait, DOOMED * RARE) for trait in new)
        return sum(worths) + PAIR * sum(1 / (1 + pairs.get(pair, 0)) for pair in _pairs(traits))

    def reach(self) -> Reach:
        covered = {mode: sorted(traits & self._goals.keys()) for mode, traits in self._covered.items() if mode != EAGER}
        lacking = self._goals.keys() - {trait for traits in covered.values() for trait in traits}
        obstacles = {trait: obstacle for trait, obstacle in self._obstacles.items() if trait in lacking}
        return Reach(op=self._op, goals=sorted(self._goals), covered=covered, obstacles=obstacles)

    def _hopeless(self, mode: str) -> set[str]:
        return {trait for trait, count in self._doomed[mode].items() if count >= ATTEMPTS} - self._hopeful[mode]

    def _worths(self, mode: str) -> Iterator[tuple[str, float]]:
        """Of the goals that are not covered. An option's values go to the items in turn."""
        index, count = self._part
        turns: Counter[str] = Counter()
        for goal, worth in sorted(self._goals.items()):
            option = goal.partition("=")[0]
            turns[option] += 1
            if goal not in self._covered[mode]:
                own = (turns[option] + zlib.crc32(option.encode())) % count == index
                yield goal, worth * (1 if own else OTHERS_PART)


def _pairs(traits: Collection[str]) -> Iterator[tuple[str, str]]:
    return combinations(sorted(traits), 2)
