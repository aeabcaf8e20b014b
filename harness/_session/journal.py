"""Writes what one process finds into the run folder."""

from collections.abc import Callable
from pathlib import Path

from harness._families.registry import Families
from harness._families.subject import Subject
from harness._judge.verdict import Judgement, as_reported
from harness._search.coverage import counts
from harness._store import writer
from harness._store.errors import by_layer
from harness._store.records import Finding, Note, Result


class Journal:
    def __init__(self, folder: Path, families: Families, passes_on: Callable[[Subject, str], list[str]]) -> None:
        self._folder, self._families, self._passes_on = folder, families, passes_on
        self.new_findings: dict[str, str] = {}  # titles by id
        self.hit: set[str] = set()  # the findings that the current item ran into
        self._problems: set[str] = set()
        self.asked = True  # whether the current item is a part of what the run was asked to test

    def note(self, note: Note) -> None:
        writer.append(self._folder, writer.NOTES, note)

    def problem(self, text: str) -> None:
        if text not in self._problems:
            self._problems.add(text)
            self.note(Note(kind="problem", text=text))

    def publish(self, finding: Finding) -> None:
        if finding.state == "new":
            self.new_findings[finding.id] = f"{finding.title}: {finding.message}"
        writer.append(self._folder, writer.FINDINGS, finding)

    def record(
        self,
        subject: Subject,
        mode: str,
        judgement: Judgement,
        seconds: float = 0.0,
        finding: str | None = None,
        *,
        reused: str = "",
        skipped: bool = False,
        failed_op: str = "",
        masked: bool = False,
    ) -> None:
        judgement = as_reported(subject.expected, mode, judgement)
        self.hit |= {finding} if finding and not skipped else set()
        result = Result(
            case=subject.id,
            op=subject.op,
            mode=mode,
            dynamic=subject.source.dynamic,
            world_size=subject.world_size,
            dtype=subject.dtype,
            verdict=judgement.verdict,
            seconds=round(seconds, 4),
            finding=finding,
            message=judgement.message,
            calls=len(subject.expected.values[0]),
            reused=reused,
            reason=judgement.reason,
            tried=judgement.tried,
            hangs=judgement.hangs,
            family=subject.family,
            collectives=None if subject.expected.sharded else len(subject.expected.ops) or None,
            ops=subject.operations if subject.operations != [subject.op] else [],
            failed_op=failed_op,
            compiled=judgement.outcome.compiled_anew,
            counts=counts(subject, mode, judgement),
            passes=self._passes_on(subject, mode),
            fired=sorted(judgement.outcome.fired),
            placed=self._families[subject.family].placed(subject.case),
            breaks=judgement.outcome.breaks,
            errors=by_layer(judgement.measures),
            asked=self.asked,
            masked=masked,
            fix=" ".join(subject.patch.fixes),
            spec=subject.spec,
        )
        writer.append(self._folder, writer.SKIPPED if skipped else writer.RESULTS, result)
