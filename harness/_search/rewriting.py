"""The search of long programs. What it has to cover is the compiler's passes, and only firing covers one."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from harness import _weights as weights
from harness._families.base import Family, Space
from harness._families.subject import Subject
from harness._modes import EAGER, uses_inductor
from harness._passes import OFF, Passes
from harness._search.draws import MOST_BARREN_BATCHES, batch
from harness._search.foresight import Foresight
from harness._search.turn import Turn
from harness._settings import Plan


class Tally:
    """How each pass has fared. `available` gives the variants of those that may be tried."""

    def __init__(self, passes: Passes, available: Mapping[str, Sequence[str]], plan: Plan) -> None:
        self.available, self._passes, self._budget, self._asked = available, passes, plan.budget, plan.options.passes
        self._fired: Counter[str] = Counter()
        self._tried: Counter[str] = Counter()  # by pass, and by pass=variant
        self._seconds: dict[str, float] = dict.fromkeys(available, 0.0)
        self._risked: Counter[str] = Counter()  # graphs, by the known fault that covers them
        self._spoiled: Counter[str] = Counter()

    def record(self, turn: Turn, risks: Collection[str]) -> None:
        self._risked.update(risks)
        self._spoiled.update(risks if turn.judgement and turn.judgement.is_fault else ())
        chosen = dict(turn.subject.source.passes)
        fired = turn.judgement.outcome.fired if turn.judgement else ()
        sharers = max(1, sum(variant != OFF for variant in chosen.values()))
        for name in self._on(turn.subject):
            self._tried.update([name, f"{name}={chosen.get(name)}"])
            self._fired[name] += name in fired
            self._seconds[name] += turn.seconds / sharers * bool(self._budget)

    def wanted(self) -> list[str]:
        names = [name for name in self.available if name in (self._asked or self.available)]
        return sorted(names, key=lambda name: -self._need(name))[: weights.PASSES_WANTED]

    def chance_of_passing(self, risks: Collection[str]) -> float:
        """A graph that a known fault spoils tests little else, and takes more compiles to tell."""
        rates = ((self._spoiled[each] + 2 * weights.MAY_FAIL) / (self._risked[each] + 2) for each in risks)
        return 1 - max(rates, default=0.0)

    def worth(self, subject: Subject) -> float:
        length = (1 + min(1, len(subject.traits) / weights.FULL_LENGTH)) / 2
        new_variants = sum(1 / (1 + self._tried[f"{n}={v}"]) for n, v in subject.source.passes if v != OFF)
        needs = [self._need(name) for name, v in subject.source.passes if name in self.available and v != OFF]
        return length * (sum(needs) + new_variants / 10 + max(map(self._need, self._on(subject)), default=0.0))

    def _on(self, subject: Subject) -> list[str]:
        chosen = dict(subject.source.passes)
        return [n for n in self.available if chosen.get(n, OFF if not self._passes[n].by_default else "") != OFF]

    def _need(self, name: str) -> float:
        """Each gets its least number of graphs first, unless it seems not to fire. Then they share the time."""
        least, fired = weights.LEAST_FIRINGS if self._budget else 1, self._fired[name]
        patience = weights.TRIES_PER_FIRING * (fired + 2) * (3 if self._passes[name].by_default else 1)
        if fired < least and self._tried[name] < patience:
            return (2 - fired / least) * (1 + bool(self._passes[name].variants and not self._budget))
        return 0.5 / (1 + (self._seconds[name] or self._tried[name]) / (1 + len(self.available[name])))


class RewriteSearch:
    """The cases of one item."""

    def __init__(self, plan: Plan, family: Family[Any], space: Space, tally: Tally, foresight: Foresight) -> None:
        self._plan, self._family, self._tally, self._foresight = plan, family, tally, foresight
        self._space = replace(space, passes=tally.available, has_function=foresight.has_function)
        self._candidates: list[Subject] = []
        self._seen: set[str] = set()
        self._batches = self._barren = 0
        self._survey = iter(family.survey(self._space, plan.seed, plan.world_sizes))

    def is_spent(self, mode: str) -> bool:
        return self._barren >= MOST_BARREN_BATCHES

    def screen(self) -> Iterator[Turn]:
        return self.compile(EAGER, reuses_graphs=False)

    def compile(self, mode: str, reuses_graphs: bool) -> Iterator[Turn]:
        """The best candidate runs in eager first. One that is refused or raises there is not worth a compile."""
        yield from (Turn(subject, mode) for subject in (self._survey if mode == "inductor" else ()))
        while subject := self._best(mode):
            eager = Turn(subject, EAGER)
            yield from [eager] * (EAGER in self._plan.modes)
            if mode == EAGER:
                return
            if not eager.judgement or eager.judgement.verdict in ("pass", "wrong"):
                yield (turn := Turn(subject, mode))
                if uses_inductor(mode):
                    self._tally.record(turn, self._foresight.risks(subject, mode))
                return
            self._barren += 0 if self._candidates else 1

    def _best(self, mode: str) -> Subject | None:
        foresight = self._foresight
        while len(self._candidates) < weights.LEAST_LONG_CANDIDATES and not self.is_spent(mode):
            self._batches += 1
            space, seed = (
                replace(self._space, wanted=self._tally.wanted()),
                f"{self._plan.seed} {self._space.world_size} {self._batches}",
            )
            drawn = batch(self._family.cases(space), seed, self._seen)
            hopeful = [
                each
                for each in drawn
                if not (
                    foresight.obstacle(each, mode)
                    or foresight.obstacle(each, EAGER)
                    or foresight.refusals(each.world_size).foresees(each, EAGER)
                )
            ]
            self._barren = 0 if hopeful else self._barren + 1
            self._candidates = hopeful or self._candidates  # the rest were passed over often enough

        def worth(subject: Subject) -> float:
            if not uses_inductor(mode):
                return -self._tally.worth(subject)
            chance = self._tally.chance_of_passing(foresight.risks(subject, mode))
            return self._tally.worth(subject) * (weights.DOOMED if foresight.obstacle(subject, mode) else chance)

        best = max(self._candidates, key=worth, default=None)
        self._candidates = [each for each in self._candidates if each is not best]
        return best
