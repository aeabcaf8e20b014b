"""What a backend with costly groups refuses, learned once so that the search seldom draws it again.

A refusal on every rank only wastes a case. One on some ranks leaves the others waiting, and costs the workers.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path

from harness._catalog import Collective
from harness._judge.verdict import Judgement
from harness._modes import EAGER
from harness._render.program import Program, Refusal
from harness._traits import holds

_Traits = frozenset[str]
_Cell = tuple[str, ...]  # an operation, and what it was given

_STILL_DRAWN = 3  # for each operation, of the refusals that cost no group
_RANKS_DIFFER = {"mixed_strides", "odd_eager=yes"}


class Refusals:
    """`allowed` gives the refusals that the backend's table allows a call with these traits."""

    def __init__(self, catalog: Mapping[str, Collective], allowed: Callable[[_Traits], list[Refusal]]) -> None:
        self._catalog, self._allowed = catalog, allowed
        self._refused: set[_Cell] = set()
        # A case file, since its operations share code; a cause; and whether it took ranks that differ.
        self._costly: set[tuple[Path, str, bool]] = set()
        self._drawn: Counter[str] = Counter()

    def learn(self, program: Program, judgement: Judgement) -> None:
        if judgement.verdict == "unsupported" and judgement.outcome.spoiled and program.case:
            for call, traits in zip(program.case.calls, program.traits, strict=True):
                tabled = judgement.reason in [refusal.reason for refusal in self._allowed(traits)]
                causes = {judgement.reason} if tabled else _stride_causes(traits)
                self._costly |= {(self._catalog[call.op].path, cause, is_lopsided(program)) for cause in causes}

    def learn_surveyed(self, program: Program, judgement: Judgement) -> None:
        """Of a plain call with one thing changed, which is then the cause."""
        if judgement.verdict == "unsupported" and judgement.detail:
            (traits,) = program.traits
            self._refused |= _layouts(program.op, traits) or {_values(program.op, traits)}

    def is_costly(self, program: Program) -> bool:
        """Whether its like has cost the workers once already."""
        assert program.case is not None
        return bool(self._costly) and any(
            (self._catalog[call.op].path, cause, lopsided) in self._costly
            for lopsided in {False, is_lopsided(program)}
            for call, traits in zip(program.case.calls, program.traits, strict=True)
            for cause in {refusal.reason for refusal in self._allowed(traits)} | _stride_causes(traits)
        )

    def worth_running(self, program: Program) -> bool:
        """In eager."""
        if not self.foresees(program, EAGER):
            return True
        if self.is_costly(program) or is_lopsided(program):
            return False
        self._drawn[program.op] += 1
        return self._drawn[program.op] <= _STILL_DRAWN

    def foresees(self, program: Program, mode: str) -> bool:
        assert program.case is not None
        if not (self._refused or self._costly):
            return False
        as_in_eager = mode == EAGER or program.partly_eager or program.breaks_graph or not program.traceable
        for call, traits in zip(program.case.calls, program.traits, strict=True):
            if _values(call.op, traits) in self._refused:
                return True
            # Dynamo replaces a call of torch.distributed by a functional one, which takes other layouts.
            if "strided" in traits and (as_in_eager or self._catalog[call.op].family != "dist"):
                layouts = {cell for cell in self._refused if cell[0] == call.op and cell[1].endswith("layout")}
                inherited = any(trait.startswith(("view_layout=", "source=")) for trait in traits)
                if layouts if inherited else layouts & _layouts(call.op, traits):
                    return True
        return self.is_costly(program)


def is_lopsided(program: Program) -> bool:
    """Whether some ranks could go on into a collective after others have raised."""
    several_calls = len(program.traits) > 1
    return (several_calls and has_subgroup(program)) or any(traits & _RANKS_DIFFER for traits in program.traits)


def has_subgroup(program: Program) -> bool:
    return any(holds("group=*", traits) for traits in program.traits)


def _values(op: str, traits: _Traits) -> _Cell:
    return op, *sorted(trait for trait in traits if trait.startswith(("dtype=", "reduction=")))


def _layouts(op: str, traits: _Traits) -> set[_Cell]:
    options = (trait.removeprefix("odd_").partition("=") for trait in traits)
    return {(op, name, value) for name, _, value in options if name in ("layout", "out_layout")}


def _stride_causes(traits: _Traits) -> set[str]:
    return {"gaps"} if "gaps" in traits else {"strided"} & traits
