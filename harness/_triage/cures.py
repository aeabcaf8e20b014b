"""Runs a failing case again with a known fault's cure, and all else as it was."""

from collections.abc import Iterator
from dataclasses import replace

from harness._families.registry import Families
from harness._families.subject import Patch, Subject
from harness._judge.verdict import Judgement
from harness._triage.failure import Failure
from harness._triage.known import Entry
from harness._trials.executor import Executor, Rigour


class Cures:
    def __init__(self, executor: Executor, families: Families) -> None:
        self._executor, self._families = executor, families
        self._tried: dict[tuple[str, str, Patch], Judgement] = {}
        self.applied = 0

    def forget(self) -> None:
        self._tried.clear()
        self.applied = 0

    def apply(self, entry: Entry, failure: Failure, *, patch_only: bool = False) -> Failure | None:
        """The case under the best cure that gives an answer. A refusal or an `unknown` is no answer."""
        self.applied += 1
        # Many cures are tried on a long program, and one that hangs as it did need not be waited for in full.
        rigour: Rigour = "once" if failure.subject.source.long and failure.judgement.verdict == "hang" else "sure"
        for subject in self._cured(entry, failure.subject, patch_only):
            key = subject.id, failure.mode, subject.patch  # entries often share a fix
            judgement = self._tried.get(key) or self._executor.trial(subject, failure.mode, rigour=rigour)
            self._tried[key] = judgement
            if judgement.verdict != "unsupported":
                return Failure(subject, failure.mode, judgement) if judgement.verdict != "unknown" else None
        return None

    def _cured(self, entry: Entry, subject: Subject, patch_only: bool) -> Iterator[Subject]:
        if entry.patch:
            yield replace(subject, patch=subject.patch | entry.patch)
        if not patch_only:
            family, covered = self._families[subject.family], entry.covered_calls(subject.traits)
            involved = set(range(len(subject.traits))) if entry.takes_several_calls else covered
            changed = family.without(subject.case, (), entry.change, covered)
            yield from family.others(subject, [changed, family.without(subject.case, entry.trigger, {}, involved)])
