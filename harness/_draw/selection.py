"""Compiling costs a hundred times an eager call, so choose which of the drawn cases get it."""

import zlib
from dataclasses import dataclass
from itertools import combinations

from harness._case import Case
from harness._render.program import Program

_WINDOW = 100  # candidates kept
# What a compiler specialises on. Each rank compiles alone, so where they differ in it their graphs can disagree.
_SPECIALISED = ("dtype=", "ndim=", "grad=", "dim=", "strided", "gaps", "repeated")
_DATAFLOW_DIFFERS = ("source=odd_", "result=odd_")  # what graph passes act on
_MEMORY_DIFFERS = ("mixed_", "late=")  # what a code generator, which lays out and reuses buffers, acts on
_OTHER_PASSES = ("grad=", "dynamic=dynamic")  # each sends a graph through parts of the compiler that others skip
_OTHER_PASSES_STAKE = {False: 60.0, True: 20.0}  # by whether the mode is costly
_WHOLE_GRAPH_STAKE = 4.0

Features = dict[tuple[str, ...], float]


@dataclass(frozen=True, eq=False)
class _Candidate:
    case: Case  # not its program, whose tensors may be large
    features: Features
    worth: float


class Selector:
    """Prefers cases whose traits, and pairs of traits, it has chosen least often.

    `part` is (i, n): of the n items for one operation, each favours other traits, so together they cover more.
    A `costly` mode leaves to the cheaper ones what tracing alone decides. A long run passes the `history` of
    the operation's earlier items, and has the time to put training and dynamic graphs early.
    """

    def __init__(self, part: tuple[int, int], costly: bool, history: Features | None = None) -> None:
        self._part, self._costly, self._long = part, costly, history is not None
        self._chosen: Features = {} if history is None else history
        self._last: Features = {}
        self._candidates: list[_Candidate] = []

    def __len__(self) -> int:
        return len(self._candidates)

    def offer(self, program: Program, promise: float) -> None:
        """`promise` is below 1 for a case that will probably stop at a refusal or a known fault."""
        assert program.case is not None
        traits = sorted(program.traits[-1])
        features: Features
        if program.must_reject:  # nothing else about it gets to run
            features = {(t, "rejected"): 5.0 if self._costly else 80.0 for t in traits if t.startswith("invalid=")}
        else:
            stakes = {trait: _stake(trait, self._costly) for trait in traits}
            features = {(a, b): stakes[a] * stakes[b] / 30 for a, b in combinations(traits, 2)}
            features |= {(trait,): stake * self._share(trait) for trait, stake in stakes.items()}
            if self._long:
                features |= {(t,): _OTHER_PASSES_STAKE[self._costly] for t in traits if t.startswith(_OTHER_PASSES)}
            # Kept apart, so that cases which stop early or break the graph do not use up a trait's turn.
            if self._long and promise == 1 and not (program.breaks_graph or program.partly_eager):
                features |= {(trait, "in a whole graph"): _WHOLE_GRAPH_STAKE for trait in traits}
        self._candidates.append(_Candidate(program.case, features, promise / _cost(program, self._costly)))
        if len(self._candidates) > 2 * _WINDOW:
            self._candidates = sorted(self._candidates, key=self._score)[-_WINDOW:]

    def take(self) -> Case:
        best = max(self._candidates, key=self._score)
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

    def _share(self, trait: str) -> float:
        return 1.0 if zlib.crc32(trait.encode()) % self._part[1] == self._part[0] else 0.5

    def _score(self, candidate: _Candidate) -> float:
        chosen = self._chosen.get
        return candidate.worth * sum(w / (1 + chosen(feature, 0)) ** 2 for feature, w in candidate.features.items())


def _stake(trait: str, costly: bool) -> float:
    if trait.startswith(_MEMORY_DIFFERS if costly else _DATAFLOW_DIFFERS):
        return 14.0
    return 4.0 if trait.startswith((*_SPECIALISED, *_MEMORY_DIFFERS, *_DATAFLOW_DIFFERS)) else 1.0


def _cost(program: Program, costly: bool) -> float:
    """Roughly the compile time, so that a case does not win just by being long."""
    assert program.case is not None
    options = program.case.options
    resized = options.get("reuse") == "sizes"
    graphs = {"static": 3, "automatic": 3, "dynamic": 1.6}[program.dynamic] if resized else 1
    graphs = max(graphs, 1.3) if program.dynamic == "dynamic" else graphs
    steps = sum(name in ("before", "after") for call in program.case.calls for name in call.options)
    graphs *= 1 + 0.2 * steps * costly  # each may be a kernel for the C++ compiler
    return graphs * (1.3 if "grad" in options else 1) * (0.65 + 0.35 * len(program.case.calls))
