"""The search of DTensor's operations. They share its time by what their cases still turn up."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from harness import _weights as weights
from harness._families.base import Family, Space
from harness._families.dtensor.writer import moves_tensors
from harness._families.subject import Subject
from harness._modes import EAGER, uses_inductor
from harness._search.draws import MOST_BARREN_BATCHES, batch
from harness._search.turn import Turn
from harness._settings import Plan

_Key = tuple[object, ...]


class Novelty:
    """What the cases so far have exercised: which ATen ops, on what, and how DTensor then placed the results."""

    def __init__(self, *, timed: bool) -> None:
        self._timed = timed
        self._spent: dict[str, float] = defaultdict(float)  # seconds beyond those of a usual case
        self._seen: Counter[_Key] = Counter()
        self._drawn: Counter[str] = Counter()  # by operation, as the next
        self._gained: dict[str, float] = defaultdict(float)
        self._compiled: Counter[_Key] = Counter()
        self.tried: dict[str, set[str]] = defaultdict(set)  # by operation: how its first operand has lain
        self._drawn_once: set[tuple[str, str]] = set()
        self.passed: dict[int, dict[_Key, Subject]] = defaultdict(dict)  # by world size, the latest of each kind

    def wanted(self, ops: Sequence[str]) -> list[str]:
        """Each operation gets time in proportion to what one has gained on average, after a first for all."""

        def worth(op: str) -> float:
            drawn, cost = self._drawn[op], self._drawn[op] + self._spent[op] / weights.USUAL_SECONDS
            return (weights.BENEFIT_OF_DOUBT + self._gained[op]) / drawn / cost if drawn else math.inf

        return sorted(ops, key=worth, reverse=True)[: weights.OPERATIONS_WANTED]

    def count_draw(self, op: str) -> None:
        self._drawn[op] += 1

    def record(self, family: Family[Any], turn: Turn) -> None:
        subject, judgement = turn.subject, turn.judgement
        self._spent[subject.op] += max(0.0, turn.seconds - weights.USUAL_SECONDS) * self._timed
        judged = judgement is not None and judgement.verdict != "unsupported" and subject.telling
        if len(subject.case.calls) == len(subject.case.mesh) == 1:
            self._count_try(subject.op, subject.case.operands[0].placements[0], judged)
        if not (judgement and judged):
            return
        placed, results = tuple(family.placed(subject.case)), tuple(sorted({*judgement.outcome.placements.values()}))
        keys: list[_Key] = [(subject.covers, subject.source.function), (subject.covers, subject.dtype)]
        keys += [(subject.covers, placed), (subject.covers, placed, results)]
        gain = sum(1 / (1 + self._seen[key]) for key in keys) / len(keys)
        self._seen.update(keys)
        gain *= weights.MOVING if moves_tensors(subject.case.calls[-1]) else 1
        self._gained[subject.op] += gain * (1 if judgement.verdict in ("pass", "wrong") else weights.DOOMED)
        if judgement.verdict == "pass":
            self.passed[subject.world_size][subject.covers, judgement.outcome.placements.get("result")] = subject

    def _count_try(self, op: str, placement: str, judged: bool) -> None:
        """A refusal may be of the form alone, as in place, so the placement gets a second try."""
        if judged or (op, placement) in self._drawn_once:
            self.tried[op].add(placement)
        self._drawn_once.add((op, placement))

    def earlier(self, world_size: int) -> list[Subject]:
        """To go on from: the latest of each placement of a result, and as many of any."""
        passed = [(key, each) for key, each in self.passed[world_size].items() if key[1]]  # that gave a DTensor
        by_placement = {key[1]: subject for key, subject in passed}
        return [*by_placement.values(), *(subject for _, subject in passed[-len(by_placement) :])]

    def to_compile(self, family: Family[Any], world_size: int, ops: Sequence[str], mode: str) -> Subject | None:
        """Of the cases that passed in eager, one whose ops and placements this kind of mode has seen least."""

        def keys(subject: Subject) -> list[_Key]:
            return [(uses_inductor(mode), each) for each in (subject.op, *subject.covers, *family.placed(subject.case))]

        own, done = set(ops), self._compiled
        fresh = [each for each in self.passed[world_size].values() if each.op in own and not done[mode, each.id]]
        latest = fresh[-weights.CANDIDATES :]
        best = max(latest, key=lambda each: sum(1 / (1 + done[k]) for k in keys(each)) / len(keys(each)), default=None)
        if best:
            done.update([(mode, best.id), *keys(best)])
        return best


class PlacementSearch:
    """The cases of one item."""

    def __init__(self, plan: Plan, family: Family[Any], space: Space, ops: Sequence[str], novelty: Novelty) -> None:
        self._plan, self._family, self._space, self._ops, self._novelty = plan, family, space, ops, novelty
        self._barren = 0
        self._drawn = self._draw()

    def is_spent(self, mode: str) -> bool:
        return self._barren >= MOST_BARREN_BATCHES * len(self._ops)

    def screen(self) -> Iterator[Turn]:
        if subject := next(self._drawn, None):
            yield (turn := Turn(subject, EAGER))
            self._novelty.record(self._family, turn)

    def compile(self, mode: str, reuses_graphs: bool) -> Iterator[Turn]:
        if EAGER not in self._plan.modes:
            yield from (Turn(subject, mode) for subject in [next(self._drawn, None)] if subject)
        elif subject := self._novelty.to_compile(self._family, self._space.world_size, self._ops, mode):
            yield Turn(subject, mode)
        else:
            yield from self.screen()

    def _draw(self) -> Iterator[Subject]:
        seen, novelty, size, number = set[str](), self._novelty, self._space.world_size, 0
        while not self.is_spent(EAGER):
            wanted, number = novelty.wanted(self._ops), number + 1
            space = replace(self._space, wanted=wanted, earlier=novelty.earlier(size), tried=novelty.tried)
            drawn = batch(self._family.cases(space), f"{self._plan.seed} {self._ops[0]} {size} {number}", seen)
            self._barren = 0 if drawn else self._barren + 1
            # The first is always drawn, so counting it moves on from an operation that gives no case.
            for op in [*(each.op for each in drawn), *({wanted[0]} - {each.op for each in drawn})]:
                novelty.count_draw(op)
            yield from drawn
