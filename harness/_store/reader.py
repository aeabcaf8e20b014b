"""Reads a run folder, also one that was cut short."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from harness._errors import ConformError
from harness._modes import VERDICTS
from harness._store.records import FORMAT, STATES, Finding, Note, Result, Run
from harness._store.writer import FINDINGS, NOTES, RESULTS, SKIPPED

Record = TypeVar("Record", bound=BaseModel)


def _preference(finding: Finding) -> tuple[object, ...]:
    """The smallest case. With no minimal one the latest record wins, which has the best estimate of a rate."""
    size = (len(finding.program), finding.case) if finding.minimal or finding.hit_rate == 1 else (0, "")
    return STATES.index(finding.state), not finding.minimal, size


@dataclass
class StoredRun:
    folder: Path
    run: Run
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def open(cls, folder: str | Path) -> "StoredRun":
        path = Path(folder) / "run.json"
        try:
            data = json.loads(path.read_text(encoding="utf-8-sig"))
            if data["format"] > FORMAT:
                raise ConformError(
                    f"{folder} has format {data['format']}, newer than {FORMAT}; upgrade conform to read it"
                )
            stored = cls(Path(folder).resolve(), Run.model_validate(data))
        except OSError as error:
            raise ConformError(
                f"{folder} is not a run folder (no run.json); give one, such as reports/latest"
            ) from error
        except (ValueError, KeyError, TypeError) as error:
            raise ConformError(f"{path} is damaged; restore it or run again") from error
        if stored.run.status == "running":
            stored.warnings.append("The run was cut short or is still going; these are the results judged so far.")
        return stored

    def results(self) -> Iterator[Result]:
        return self._journal(RESULTS, Result)

    def skipped(self) -> Iterator[Result]:
        return self._journal(SKIPPED, Result)

    def notes(self) -> list[Note]:
        return list(self._journal(NOTES, Note))

    def findings(self) -> list[Finding]:
        """One for each id, new and silent ones first. Parallel workers may each have recorded the same."""
        recorded = list(self._journal(FINDINGS, Finding)) or self._published_findings()
        best: dict[str, Finding] = {}
        recorded.reverse()
        for finding in sorted(recorded, key=_preference):
            best.setdefault(finding.id, finding)
        return sorted(best.values(), key=lambda f: (STATES.index(f.state), VERDICTS.index(f.verdict), f.id))

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)

    def _published_findings(self) -> list[Finding]:
        path = self.folder / "findings.json"
        try:
            return [Finding.model_validate(item) for item in json.loads(path.read_bytes())] if path.exists() else []
        except ValueError:
            self.warn("findings.json is damaged and was left out.")
            return []

    def _journal(self, name: str, model: type[Record]) -> Iterator[Record]:
        if not (self.folder / name).exists():
            return
        damaged = 0
        with (self.folder / name).open("rb") as lines:
            for line in filter(bytes.strip, lines):
                try:
                    yield model.model_validate_json(line)
                except ValidationError:
                    damaged += 1
        if damaged:
            self.warn(f"{name} is cut short or damaged: {damaged} of its lines could not be read.")
