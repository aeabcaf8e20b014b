"""Tries the cures of known.toml on a user's file. One that mends it names the fault, and excuses nothing."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import reduce
from operator import or_
from typing import Any

from harness._errors import TaskError
from harness._families.files import FileFamily, NoReference, Trial, answers, probed
from harness._families.subject import Patch, Subject
from harness._judge.errors import first_error
from harness._judge.verdict import Judgement, judge
from harness._known.entries import Entry
from harness._known.matcher import looks_like
from harness._modes import EAGER
from harness._settings import Plan
from harness._trials.failure import Failure


@dataclass(frozen=True)
class Remedy:
    entry: Entry
    lines: list[str]  # the user's
    referenced: Subject  # unpatched, with the reference that it has under the cure
    verdicts: dict[str, Judgement]  # by mode, if the cure has given a reference where there was none


class Remedies:
    def __init__(self, plan: Plan, family: FileFamily[Any], trial: Trial, failure: Failure) -> None:
        self._plan, self._family, self._trial, self._failure = plan, family, trial, failure
        self._refereed = family.is_refereed(failure.subject, failure.judgement)

    def find(self, entries: Sequence[Entry], by_mode: dict[str, Judgement]) -> Remedy | None:
        eager_is_right = self._refereed and EAGER in by_mode and by_mode[EAGER].is_right
        suspects = [entry for entry in entries if entry.patch and self._may_be(entry, eager_is_right)]
        for patch in self._patches(suspects):
            # Once more without it, and with it: a race may have let it pass by chance.
            if self._fails_again() and (cured := self.mended(patch)):
                verdicts = {} if self._refereed else self._judged_anew(cured, by_mode)
                own = [entry for entry in suspects if entry.patch == patch]
                called, lines = self._collectives(by_mode), self._changed_lines(patch, by_mode)
                entry = max(own, key=lambda each: self._likeness(each, called, lines, verdicts))
                by_name = [line for kind, line in called if line and _names(entry, kind)]
                referenced = replace(cured, patch=Patch(), expected=cured.expected.in_full)
                return Remedy(entry, list(dict.fromkeys(lines or by_name)), referenced, verdicts)
        return None

    def mended(self, patch: Patch) -> Subject | None:
        """The subject under the patch, with the reference that it has there, if it is then right."""
        subject, mode = replace(self._failure.subject, patch=patch), self._failure.mode
        try:
            if self._refereed and any(seen for (seen, *_) in subject.expected.values):
                return subject if self._family.examine(subject, mode, self._trial).is_right else None
            return self._mended_with_new_reference(subject)
        except (NoReference, TaskError):
            return None

    def _mended_with_new_reference(self, subject: Subject) -> Subject | None:
        """Eager may be what the patch changes, or may have given nothing without it."""
        family, mode = self._family, self._failure.mode
        fresh = replace(family.subject(subject.case), patch=subject.patch)
        try:
            anew = family.referenced(fresh, replace(self._plan, modes=[mode]), self._trial)
        except TaskError:  # every mode raises now, which mends only a call that eager had rejected
            rejected = self._failure.judgement.verdict == "accepted"
            return subject if rejected and family.examine(subject, mode, self._trial).is_right else None
        return anew if family.examine(anew, mode, self._trial).is_right else None

    def _fails_again(self) -> bool:
        failure = self._failure
        return failure.judgement.resembles(self._family.examine(failure.subject, failure.mode, self._trial))

    def _may_be(self, entry: Entry, eager_is_right: bool) -> bool:
        """A fix changes only what is broken. An option changes much, so its fault must also look like this one."""
        mode, judgement = self._failure.mode, self._failure.judgement
        if entry.fix:
            return entry.covers_mode(mode) or (entry.covers_mode(EAGER) and not eager_is_right)
        fired = judgement.verdict != "wrong" or judgement.outcome.fired.keys() >= set(entry.where)
        return entry.covers_mode(mode) and fired and looks_like(entry, replace(judgement, mismatches=()))

    def _patches(self, suspects: Sequence[Entry]) -> Iterator[Patch]:
        """Those that mend it. The fixes do not clash, so one run can rule out all of them."""
        likely = [entry.patch for entry in suspects if entry.family == self._failure.subject.family]
        yield from filter(self.mended, likely)
        patches = list(dict.fromkeys(entry.patch for entry in suspects if entry.patch not in likely))
        fixes = [patch for patch in patches if not patch.config]
        if fixes and self.mended(reduce(or_, fixes)):
            yield _halved(fixes, lambda half: bool(self.mended(reduce(or_, half))))
        yield from (patch for patch in patches if patch.config and self.mended(patch))

    def _judged_anew(self, cured: Subject, by_mode: dict[str, Judgement]) -> dict[str, Judgement]:
        judged = {
            mode: judge(cured.expected, seen.outcome, needs_graph=False)
            for mode, seen in by_mode.items()
            if seen.verdict in ("pass", "wrong", "accepted")
        }
        return judged if any(each.is_fault for each in judged.values()) else {}

    def _collectives(self, by_mode: dict[str, Judgement]) -> list[tuple[str, str]]:
        """Their kinds and lines. Eager knows the lines best."""
        issued = by_mode.get(EAGER, self._failure.judgement).outcome.issued
        return [(kind.partition(" ")[0], line) for sequence in issued.values() for _, _, kind, line in sequence]

    def _changed_lines(self, patch: Patch, by_mode: dict[str, Judgement]) -> list[str]:
        """Where it raised, or else the first line that leaves other tensors behind under the patch."""
        subject, judgement, eager = self._failure.subject, self._failure.judgement, by_mode.get(EAGER)
        raising = eager if eager and judgement.verdict == "accepted" else judgement
        if (error := first_error(raising.outcome)) and error["line"]:
            return [error["line"]]
        if judgement.verdict != "wrong" or patch.config or not eager or (eager.is_right and self._refereed):
            return []
        runs = [answers(probed(each, "lines", self._trial)) for each in (subject, replace(subject, patch=patch))]
        changes = []
        for ranks in zip(*runs, strict=False):
            stock, cured = ([effect for round_ in rank for effect in round_] for rank in ranks)
            changes += [(at, a[0]) for at, (a, b) in enumerate(zip(stock, cured, strict=False)) if a != b][:1]
        return [min(changes)[1]] if changes else []

    def _likeness(
        self, entry: Entry, called: list[tuple[str, str]], lines: list[str], verdicts: dict[str, Judgement]
    ) -> tuple[bool, ...]:
        """Entries share a fix. The likeliest is about the call on that line, and fails there as this did."""
        failure = self._failure
        faults = {m: each for m, each in verdicts.items() if each.is_fault} or {failure.mode: failure.judgement}
        mode, seen = next(iter(faults.items()))
        return (
            seen.verdict in entry.bare_verdicts,
            looks_like(entry, replace(seen, mismatches=())),
            entry.covers_mode(mode),
            any(_names(entry, kind) for kind, line in called if line in lines or not lines),
        )


def _names(entry: Entry, kind: str) -> bool:
    """Whether one of its operations is this collective, as the flight recorder spells it."""
    wanted = kind.replace("_", "").removesuffix("base")
    own = (op.rpartition(".")[2].replace("_", "") for op in entry.ops if not op.startswith(("dtensor", "dataflow")))
    return any(name.startswith(wanted) or fnmatchcase(wanted, name) for name in own)


def _halved(patches: list[Patch], mends: Callable[[list[Patch]], bool]) -> Patch:
    while len(patches) > 1:
        half = patches[: len(patches) // 2]
        patches = half if mends(half) else patches[len(half) :]
    return patches[0]
