"""What a backend with costly groups refuses, learned once so that the search seldom draws it again.

A refusal on every rank only wastes a case. One on some ranks leaves the others waiting, and costs the workers.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path

from harness._families.base import Target
from harness._families.subject import Subject
from harness._judge.verdict import Judgement
from harness._modes import EAGER
from harness._patterns import holds
from harness._program.nodes import Refusal

_Traits = frozenset[str]
_Cell = tuple[str, ...]  # an operation, and what it was given

_STILL_DRAWN = 3  # for each operation, of the refusals that cost no group
_RANKS_DIFFER = {"mixed_strides", "odd_eager=yes"}


class Refusals:
    """`allowed` gives the refusals that the backend's table allows a call with these traits."""

    def __init__(self, targets: Mapping[str, Target], allowed: Callable[[_Traits], list[Refusal]]) -> None:
        self._targets, self._allowed = targets, allowed
        self._refused: set[_Cell] = set()
        # A case file, since its operations share code; a cause; and whether it took ranks that differ.
        self._costly: set[tuple[Path | None, str, bool]] = set()
        self._drawn: Counter[str] = Counter()

    def learn(self, subject: Subject, judgement: Judgement) -> None:
        if judgement.verdict == "unsupported" and judgement.outcome.spoiled:
            for op, traits in zip(subject.expected.ops, subject.traits, strict=True):
                tabled = judgement.reason in [refusal.reason for refusal in self._allowed(traits)]
                causes = {judgement.reason} if tabled else _stride_causes(traits)
                self._costly |= {(self._targets[op].path, cause, is_lopsided(subject)) for cause in causes}

    def learn_surveyed(self, subject: Subject, judgement: Judgement | None) -> None:
        """Of a plain call with one thing changed, which is then the cause."""
        if judgement and judgement.verdict == "unsupported" and judgement.detail:
            (traits,) = subject.traits
            self._refused |= _layouts(subject.op, traits) or {_values(subject.op, traits)}

    def is_costly(self, subject: Subject) -> bool:
        """Whether its like has cost the workers once already."""
        return bool(self._costly) and any(
            (self._targets[op].path, cause, lopsided) in self._costly
            for lopsided in {False, is_lopsided(subject)}
            for op, traits in zip(subject.expected.ops, subject.traits, strict=True)
            for cause in {refusal.reason for refusal in self._allowed(traits)} | _stride_causes(traits)
        )

    def worth_running(self, subject: Subject) -> bool:
        """In eager."""
        if not self.foresees(subject, EAGER):
            return True
        if self.is_costly(subject) or is_lopsided(subject):
            return False
        self._drawn[subject.op] += 1
        return self._drawn[subject.op] <= _STILL_DRAWN

    def foresees(self, subject: Subject, mode: str) -> bool:
        if not (self._refused or self._costly):
            return False
        as_in_eager = mode == EAGER or subject.source.runs_eager_code
        for op, traits in zip(subject.expected.ops, subject.traits, strict=True):
            if _values(op, traits) in self._refused:
                return True
            # Dynamo replaces a call of torch.distributed by a functional one, which takes other layouts.
            if "strided" in traits and (as_in_eager or not self._targets[op].function.startswith("dist.")):
                layouts = {cell for cell in self._refused if cell[0] == op and cell[1].endswith("layout")}
                inherited = any(trait.startswith(("view_layout=", "source=")) for trait in traits)
                # A complex tensor reaches the backend as a real view, which has another layout.
                unsure = inherited or traits >= {"kind=complex", "mixed_strides"}
                if layouts if unsure else layouts & _layouts(op, traits):
                    return True
        return self.is_costly(subject)


def is_lopsided(subject: Subject) -> bool:
    """Whether some ranks could go on into a collective after others have raised."""
    several_calls = len(subject.traits) > 1
    return (several_calls and has_subgroup(subject)) or any(traits & _RANKS_DIFFER for traits in subject.traits)


def has_subgroup(subject: Subject) -> bool:
    return any(holds("group=*", traits) for traits in subject.traits)


def _values(op: str, traits: _Traits) -> _Cell:
    return op, *sorted(trait for trait in traits if trait.startswith(("dtype=", "reduction=")))


def _layouts(op: str, traits: _Traits) -> set[_Cell]:
    options = (trait.removeprefix("odd_").partition("=") for trait in traits)
    return {(op, name, value) for name, _, value in options if name in ("layout", "out_layout")}


def _stride_causes(traits: _Traits) -> set[str]:
    return {"gaps"} if "gaps" in traits else {"strided"} & traits
