"""Writes a run folder so that whatever was judged survives a kill: journals grow by whole lines, and
every other file is replaced in one step."""

import contextlib
import os
import tempfile
from datetime import datetime, timezone
from pathlib import Path

from pydantic import BaseModel

from harness._errors import ConformError

RESULTS, SKIPPED, FINDINGS, NOTES = "results.jsonl", "skipped.jsonl", "findings.jsonl", "notes.jsonl"
NIGHT = "night.json"


def create_run_folder(out: str | None) -> Path:
    return create_folder(out, first_file=RESULTS)


def create_folder(out: str | None, prefix: str = "", *, first_file: str = "summary.md") -> Path:
    """Claims an empty folder. Without `out` it is a new one in reports/, which `latest` then points at."""
    try:
        if out is None:
            Path("reports").mkdir(exist_ok=True)
            stamp = datetime.now(timezone.utc).strftime("%Y%m%d-%H%M%S-")
            folder = Path(tempfile.mkdtemp(prefix=prefix + stamp, dir="reports")).absolute()
            folder.chmod(0o755)
        else:
            folder = Path(out).absolute()
            folder.mkdir(parents=True, exist_ok=True)
            if any(folder.iterdir()):
                raise FileExistsError
        (folder / first_file).touch(exist_ok=False)  # of two runs that race for a folder, one fails here
    except FileExistsError:
        raise ConformError(f"{out or 'reports'} is in use or not an empty folder; give --out a new one") from None
    except OSError as error:
        raise ConformError(f"cannot write to {out or 'reports'} ({error.strerror}); choose another --out") from error
    if out is None:
        point(folder.parent / "latest", folder)
    return folder


def point(link: Path, target: Path) -> None:
    with contextlib.suppress(OSError):  # a convenience, which some file systems lack
        temporary = link.with_name(f".{link.name}-{os.getpid()}")
        temporary.symlink_to(os.path.relpath(target, link.parent))
        temporary.replace(link)


def append(folder: Path, journal: str, record: BaseModel) -> None:
    """One write to a file opened for appending, so xdist workers can share it."""
    line = (record.model_dump_json() + "\n").encode()
    try:
        with (folder / journal).open("ab", buffering=0) as file:
            if file.write(line) != len(line):
                raise OSError(0, "No space left on device")
    except OSError as error:
        raise _unwritable(folder, error) from error


def write(path: Path, text: str) -> None:
    temporary = path.with_name(f".{path.name}-{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_text(text, encoding="utf-8", errors="replace")
        temporary.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise _unwritable(path, error) from error


def _unwritable(path: Path, error: OSError) -> ConformError:
    return ConformError(f"cannot write to {path} ({error.strerror}); free some space or choose another --out")
