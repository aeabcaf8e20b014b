"""The nights that a matrix has stored: reading them, joining those of several jobs, and pruning them."""

import contextlib
import shutil
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from harness._errors import ConformError
from harness._report.build import build_report
from harness._report.index import Night, Row, RowRecord
from harness._store import writer
from harness._store.reader import StoredRun


def folders(root: Path) -> list[Path]:
    """Oldest first."""
    return sorted(path for path in root.glob("[0-9]*") if path.is_dir())


def lock(folder: Path) -> FileLock:
    """Held while a night runs, so that another matrix does not prune it."""
    return FileLock(folder / ".lock", timeout=0)


def trend(earlier: Sequence[Path]) -> list[Night]:
    """A night that was cut short has no point: its counts would pass for an improvement."""
    return [night for night in map(_read, earlier) if night and night.finished]


def attempts(job: str, earlier: Sequence[Path]) -> list[Path]:
    return [folder for folder in earlier if job and (night := _read(folder)) and night.job == job]


def to_carry(name: str, earlier: Sequence[Path]) -> list[StoredRun]:
    """The row's newest complete run, last, after any later ones that found something and did not finish."""
    runs: list[StoredRun] = []
    for folder in reversed(earlier):
        with contextlib.suppress(ConformError):
            if (stored := StoredRun.open(folder / name)).run.status == "complete":
                return [*runs, stored]
            runs += [stored] if any(finding.state in ("new", "old") for finding in stored.findings()) else []
    return runs


def open_run(folder: Path) -> StoredRun:
    stored = StoredRun.open(folder)
    if stored.run.status == "running":  # it was killed before it wrote its report
        build_report(stored)
    return stored


def collect(root: Path, names: Sequence[str]) -> list[Row]:
    """A row for each name, from the nights at any depth under `root`. One that is in none is broken."""
    found: dict[str, tuple[Path, RowRecord]] = {}
    for folder in sorted(path.parent for path in root.rglob(writer.NIGHT)):
        for record in night.rows if (night := _read(folder)) else ():
            if record.name in found and record.name in names:
                raise ConformError(f"{root} has the row {record.name} twice; give --collect the jobs of one night")
            found[record.name] = folder, record
    missing = "its job left no result; see that job's log"
    return [_row(*found[name]) if name in found else Row(name, reason=missing, broken=True) for name in names]


def prune(earlier: Sequence[Path], keep: int) -> None:
    """Empties all but the newest `keep`. night.json stays for the trend, and so does whatever a user put there."""
    for folder in earlier[: max(0, len(earlier) - keep)]:
        night = _read(folder)
        # A night that was renamed, copied or linked is one that somebody wants.
        if not (night and night.prunable and night.name == folder.name) or folder.is_symlink():
            continue
        runs = [path for path in folder.iterdir() if path.name in {row.name for row in night.rows}]
        if any(stored.folder.parent == folder.resolve() for run in runs for stored in to_carry(run.name, earlier)):
            continue
        with contextlib.suppress(OSError), lock(folder):  # a lock that is taken raises one too
            for name in ("index.html", "summary.md"):
                (folder / name).unlink(missing_ok=True)
            for run in runs:
                shutil.rmtree(run)


def _row(folder: Path, record: RowRecord) -> Row:
    if record.reason and not (folder / record.name / "run.json").exists():
        return Row(record.name, reason=record.reason, broken=record.broken)
    try:
        return Row(record.name, open_run(folder / record.name), broken=record.broken, since=record.since)
    except ConformError as error:
        return Row(record.name, reason=str(error), broken=True)


def _read(folder: Path) -> Night | None:
    try:
        return Night.model_validate_json((folder / writer.NIGHT).read_bytes())
    except (OSError, ValueError):
        return None
