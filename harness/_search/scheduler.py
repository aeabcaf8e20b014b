"""The scheduler: which case runs next, and in which mode.

A compile goes to the candidate that adds most for its cost, once it has run in eager, which is nearly free.
"""

import time
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from harness import _weights as weights
from harness._backends.base import Backend
from harness._families.base import Family, Space, Target
from harness._families.registry import Families
from harness._families.subject import Subject
from harness._modes import EAGER, uses_inductor
from harness._search.costs import Costs, size_of
from harness._search.coverage import Coverage, counts
from harness._search.draws import MOST_BARREN_BATCHES, batch, space_on, stream
from harness._search.foresight import Foresight
from harness._search.placing import Novelty, PlacementSearch
from harness._search.rewriting import RewriteSearch, Tally
from harness._search.shares import Item, Shares, effort, kind, modes_for
from harness._search.turn import Turn
from harness._settings import Plan
from harness._triage.clock import Clock

_MOST_PASSED_OVER = 60  # foreseen refusals in a row; then the backend takes next to nothing of this operation
_MOST_OWED = 20  # turns past an item's time, to come by a case that could show a fault


@dataclass(eq=False)
class _Candidate:
    case: Any  # not its subject, whose tensors may be large
    covers: frozenset[str]
    size: float
    obstacles: dict[str, str]  # by the modes in which it has yet to run; empty where none is expected
    screened: bool = False


def survey_refusals(
    ops: Sequence[tuple[Family[Any], Target]], world_size: int, backend: Backend, foresight: Foresight, deadline: float
) -> Iterator[Turn]:
    """Each answer is judged as any case is, so a refusal that the backend's table lacks is a finding."""
    refusals = foresight.refusals(world_size)
    for family, target in ops:
        space = space_on(backend, target.op, world_size)
        for subject in family.refusal_survey(space) if foresight.can_reach(target, world_size) else ():
            if time.time() > deadline:
                return
            if not refusals.is_costly(subject):
                yield (turn := Turn(subject, EAGER))
                refusals.learn_surveyed(subject, turn.judgement)


class Scheduler:
    def __init__(
        self,
        plan: Plan,
        backend: Backend,
        families: Families,
        foresight: Foresight,
        clock: Clock,
        items: Sequence[Item],
        own: Sequence[Item],
    ) -> None:
        self._plan, self._backend, self._families = plan, backend, families
        self._foresight, self._clock = foresight, clock
        self._items = [item for item in items if foresight.can_reach(item.target, item.world_size)]
        self._shares = Shares(plan, clock, self._items, [item for item in own if item in self._items])
        self._costs = Costs()
        self._judged: set[str] = set()  # the modes in which a case has been right
        self._owed: Counter[str] = Counter()
        self._tally: Tally | None = None
        self._novelty = Novelty(timed=True)
        self.coverage: dict[str, Coverage] = {}  # by operation

    def turns(self, item: Item) -> Iterator[Turn]:
        plan, family, op, size = self._plan, self._families[item.family], item.target.op, item.world_size
        companions = sorted({e.target.op for e in self._items if e.target.traced and e.family == item.family})
        space = space_on(self._backend, op, size, companions)
        if item not in self._items:  # one record of why it is not covered
            plain = islice(stream(family.cases(space), op), 1)
            yield from (Turn(subject, mode) for subject in plain for mode in plan.modes)
            return
        search = self._search(item, space)
        told = yield from self._taken(item, search, self._shares.modes(item))
        # A budget may leave an item one case, and an empty or invalid one would pass whatever torch does.
        for _ in range(_MOST_OWED if plan.budget and size > 1 else 0):
            told = told or (yield from self._taken(item, search, plan.modes[:1]))
        # Nor may a short budget leave out one of the profile's own modes, which would make the run exit 2.
        for mode in modes_for(item, plan) if plan.budget and not plan.options.modes else ():
            if mode not in self._judged and self._owed[mode] < _MOST_OWED:
                self._owed[mode] += 1
                yield from self._taken(item, search, [mode])

    def _taken(self, item: Item, search: "_AnySearch", modes: Iterable[str]) -> Generator[Turn, None, bool]:
        """Gives whether a case ran that could show a fault."""
        told = False
        for mode in modes:
            started, key = self._clock.searching(), (effort(item.target), mode)
            for turn in search.screen() if mode == EAGER else search.compile(mode, self._backend.reuses_graphs):
                yield turn
                self._shares.ran[item.world_size] += bool(turn.judgement and turn.judgement.tried)
                if turn.judgement and turn.judgement.is_right:
                    self._judged.add(turn.mode)
                told |= bool(turn.judgement and turn.subject.telling)
                if turn.after and self._clock.out_of_time():
                    break
            self._shares.spent[key] = self._shares.spent.get(key, 0.0) + self._clock.searching() - started
            if search.is_spent(mode):
                break
        return told

    def _search(self, item: Item, space: Space) -> "_AnySearch":
        """Without a budget an item's cases must not depend on which items ran before it, here or elsewhere."""
        plan, family, op = self._plan, self._families[item.family], item.target.op
        if item.pool:
            novelty = self._novelty if plan.budget else Novelty(timed=False)
            return PlacementSearch(plan, family, space, item.pool, novelty)
        if item.target.long:
            if not (self._tally and plan.budget):
                self._tally = Tally(self._foresight.passes, self._foresight.available_passes, plan)
            return RewriteSearch(plan, family, space, self._tally, self._foresight)
        if not plan.budget:
            scarce = [mode for mode in plan.modes if self._shares.count(item, mode) <= 2]
            self.coverage[op] = Coverage(op, (plan.world_sizes.index(item.world_size), len(plan.world_sizes)), scarce)
        return _Search(plan, family, space, self.coverage.setdefault(op, Coverage(op)), self._foresight, self._costs)


class _Search:
    """The cases of one item."""

    def __init__(
        self, plan: Plan, family: Family[Any], space: Space, coverage: Coverage, foresight: Foresight, costs: Costs
    ) -> None:
        self._plan, self._family, self._space, self._coverage = plan, family, space, coverage
        self._foresight, self._refusals, self._costs = foresight, foresight.refusals(space.world_size), costs
        self._candidates: deque[_Candidate] = deque(maxlen=weights.CANDIDATES)
        self._invalid: dict[frozenset[str], _Candidate] = {}  # that eager has rightly rejected, by what they cover
        self._seen: set[str] = set()
        self._batches = self._barren = self._compiles = 0
        self._eager = self._eager_cases()

    def is_spent(self, mode: str) -> bool:
        return self._barren >= MOST_BARREN_BATCHES and not any(mode in each.obstacles for each in self._candidates)

    def screen(self) -> Iterator[Turn]:
        """One case in eager."""
        for subject in islice(self._eager, _MOST_PASSED_OVER):
            if (yield from self._screened(self._candidate(subject), subject)):
                return
        self._barren = MOST_BARREN_BATCHES

    def compile(self, mode: str, reuses_graphs: bool) -> Iterator[Turn]:
        """One case with a compile of its own, after the eager runs that choose it and before those that reuse it."""
        coverage = self._coverage
        self._compiles += kind(mode) == "traced"
        for subject in self._drawn(mode):
            self._candidate(subject)
        while (best := self._best(mode)) and not best.screened:
            yield from self._screened(best, self._family.subject(best.case))
        if best:
            tried = coverage.suspects(best.covers, mode) if best.obstacles.pop(mode) else best.covers
            turn = Turn(self._family.subject(best.case), mode)
            yield from [turn] * (not self._refusals.is_costly(turn.subject))
            coverage.record(turn.subject, mode, turn.judgement, tried)
            if turn.judgement and turn.judgement.verdict == "pass" and counts(turn.subject, mode, turn.judgement):
                if self._plan.budget:
                    self._costs.record(best.covers, best.size, mode, turn.seconds)
                yield from self._reused(turn.subject, mode) if reuses_graphs else ()

    def _best(self, mode: str) -> _Candidate | None:
        # An invalid call covers one trait, so it would never win. Yet nothing else shows that a compiler accepts it.
        if self._plan.budget and kind(mode) == "traced" and self._compiles % weights.INVALID_EVERY == 0:
            for covers, each in self._invalid.items():
                if each.obstacles.get(mode) == "" and self._coverage.is_untried(covers, mode):
                    return each
        wanted = self._coverage.wanted(mode)

        def worth(each: _Candidate) -> float:
            gain = self._coverage.gain(each.covers, mode, wanted, doomed=bool(each.obstacles[mode]))
            return gain / self._costs.estimate(each.covers, each.size, mode)

        return max((each for each in self._candidates if mode in each.obstacles), key=worth, default=None)

    def _drawn(self, mode: str) -> list[Subject]:
        plan, space = self._plan, replace(self._space, wanted=self._coverage.aims(mode))
        self._batches += 1
        drawn = batch(
            self._family.cases(space), f"{plan.seed} {space.op} {space.world_size} {self._batches}", self._seen
        )
        self._barren = 0 if drawn else self._barren + 1
        return drawn

    def _eager_cases(self) -> Iterator[Subject]:
        """Under a budget, drawn cases take turns with the survey, so that an item with little time has some of each."""
        plan, drawn = self._plan, self._drawn_for_eager()
        for subject in self._family.survey(self._space, plan.seed, () if plan.budget else plan.world_sizes):
            if subject.id not in self._seen:
                self._seen.add(subject.id)
                yield subject
                yield from islice(drawn, bool(plan.budget))
        yield from drawn

    def _drawn_for_eager(self) -> Iterator[Subject]:
        while self._barren < MOST_BARREN_BATCHES:
            yield from self._drawn(EAGER)

    def _candidate(self, subject: Subject) -> _Candidate:
        modes = (mode for mode in self._plan.modes if mode != EAGER and not self._refusals.foresees(subject, mode))
        obstacles = {mode: self._foresight.obstacle(subject, mode) for mode in modes}
        self._coverage.offer(subject, self._space)
        for mode in filter(obstacles.get, obstacles):
            self._coverage.foresee(subject.covers, mode, obstacles[mode])
        self._candidates.append(_Candidate(subject.case, subject.covers, size_of(subject), obstacles))
        return self._candidates[-1]

    def _screened(self, candidate: _Candidate, subject: Subject) -> Generator[Turn, None, bool]:
        """It runs in eager, and gives True, unless that is sure to be refused."""
        turn, candidate.screened = Turn(subject, EAGER), True
        if runs := EAGER in self._plan.modes and self._refusals.worth_running(subject):
            yield turn
            self._coverage.record(subject, EAGER, turn.judgement)
        verdict = turn.judgement.verdict if turn.judgement else "pass"
        for mode in [mode for mode, obstacle in candidate.obstacles.items() if not obstacle]:
            candidate.obstacles[mode] = "" if verdict in ("pass", "wrong") else f"{verdict} in eager"
            self._coverage.foresee(subject.covers, mode, candidate.obstacles[mode])
        if turn.judgement and verdict == "pass" and subject.expected.must_reject and len(subject.traits) == 1:
            self._invalid.setdefault(subject.covers, candidate)
        return runs

    def _reused(self, compiled: Subject, mode: str) -> Iterator[Turn]:
        """Get more out of a graph that is paid for. It stops once variants cause compiles of their own."""
        source, budget = compiled.source, self._plan.budget
        resize = source.dynamic == "dynamic" or (source.dynamic == "automatic" and source.graphs > 1)
        number = weights.MORE_SHAPES[kind(mode) if budget else "quick"] if resize else weights.MORE_DATA
        spare_compiles = int(bool(budget) and not uses_inductor(mode))
        for variant in islice(self._family.variants(compiled, resize=resize), number if source.traceable else 0):
            yield (turn := Turn(variant, mode, after=compiled))
            self._coverage.record(variant, mode, turn.judgement)
            spare_compiles -= bool(turn.judgement and turn.judgement.outcome.compiled_anew)
            if not turn.judgement or turn.judgement.verdict != "pass" or spare_compiles < 0:
                return


_AnySearch = _Search | RewriteSearch | PlacementSearch
