"""`conform matrix`: every row of a TOML file that this machine can run, and one page over them."""

import argparse
import contextlib
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt

from harness._cli.options import duration
from harness._errors import ConformError
from harness._report.index import Night, Row, write_diff, write_index
from harness._run.environments import check_release, has_tpu, interpreter_for
from harness._settings import PROFILES, fresh_seed
from harness._store import writer
from harness._store.reader import StoredRun
from harness._userfile import read_toml


def _listed(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _seconds(value: object) -> float:
    try:
        return duration(str(value))
    except argparse.ArgumentTypeError as error:
        raise ValueError("use a duration such as 90s, 10m or 1h") from error


def _release(value: str) -> str:
    try:
        return check_release(value)
    except ConformError as error:
        raise ValueError("use a release in full, like 2.13.0, or nightly") from error


class _Rows(BaseModel):
    model_config = ConfigDict(extra="forbid")

    device: Literal["cpu", "cuda", "xla", "tpu"] = "cpu"
    torch: Annotated[list[Annotated[str, AfterValidator(_release)]], BeforeValidator(_listed), Field(min_length=1)]
    fix: Annotated[list[bool], BeforeValidator(_listed), Field(min_length=1)] = [False]
    backend: Annotated[str, Field(pattern=r"^\w+$")] | None = None
    world_sizes: list[PositiveInt] = []
    select: str | None = None


class Matrix(BaseModel):
    """See docs/nightly.md."""

    model_config = ConfigDict(extra="forbid")

    format: Literal[1] = 1
    profile: Literal["quick", "nightly"] = "nightly"
    budget: Annotated[float, BeforeValidator(_seconds)] | None = None
    row: list[_Rows] = Field(min_length=1)


@dataclass(frozen=True)
class Job:
    name: str
    device: str
    torch: str
    flags: list[str]


def jobs(matrix: Matrix) -> Iterator[Job]:
    seed = PROFILES[matrix.profile].seed
    seed = fresh_seed() if seed is None else seed  # one for the night, so that its rows draw the same cases
    for rows in matrix.row:
        flags = [f"--profile={matrix.profile}", f"--seed={seed}", f"--device={rows.device}"]
        flags += [f"--backend={rows.backend}"] if rows.backend else []
        flags += [f"--world-sizes={','.join(map(str, rows.world_sizes))}"] if rows.world_sizes else []
        flags += ["-k", rows.select] if rows.select else []
        for torch in rows.torch:
            for fix in rows.fix:
                name = "-".join(filter(None, [rows.device, rows.backend, torch, "fix" * fix]))
                yield Job(name, rows.device, torch, flags + ["--fix"] * fix)


def main(arguments: argparse.Namespace) -> int:
    matrix = read_toml(Path(arguments.file), Matrix)
    chosen = [job for job in jobs(matrix) if fnmatchcase(job.name, arguments.only or "*")]
    names = [job.name for job in chosen]
    if not chosen:
        raise ConformError(
            f"--only {arguments.only} matches no row; use one of {', '.join(j.name for j in jobs(matrix))}"
        )
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise ConformError(f"{arguments.file} has the row {repeated} twice; remove one")
    root = Path(arguments.out).absolute()
    earlier = sorted(path for path in root.glob("[0-9]*") if path.is_dir())
    tonight = writer.create_folder(str(root / datetime.now(timezone.utc).strftime("%Y%m%d-%H%M%S")))
    history = []
    for folder in earlier:
        with contextlib.suppress(OSError, ValueError):  # a night that was cut short has no point
            history.append(Night.model_validate_json((folder / "night.json").read_bytes()))
    rows = [_run(job, arguments.budget or matrix.budget, tonight, earlier) for job in chosen]
    night = write_index(tonight, rows, history)
    writer.point(root / "latest", tonight)
    print(f"\n{night.new} new and {night.known} known findings. Index: {tonight / 'index.html'}")
    return night.exit_code


def _run(job: Job, budget: float | None, tonight: Path, earlier: list[Path]) -> Row:
    print(f"\n== {job.name}", flush=True)
    missing = {"cuda": not shutil.which("nvidia-smi"), "tpu": not has_tpu()}.get(job.device)
    row = Row(job.name, reason=f"this machine has no {'NVIDIA GPU' if job.device == 'cuda' else 'TPU'}")
    try:
        if not missing:
            previous = _previous(job.name, earlier)
            command = [sys.executable, "-m", "harness", "run", *job.flags, f"--out={tonight / job.name}"]
            command += [f"--python={interpreter_for(job.torch, job.device)}"]
            command += [f"--budget={budget}"] * bool(budget) + ([f"--carry={previous.folder}"] if previous else [])
            errors = subprocess.run(command, stderr=subprocess.PIPE, text=True).stderr
            if not (tonight / job.name / "run.json").exists():
                raise ConformError(errors.strip().removeprefix("conform: "))
            print(errors, end="", file=sys.stderr)
            stored = StoredRun.open(tonight / job.name)
            return Row(job.name, stored, diff=write_diff(previous, stored, stored.folder) if previous else None)
    except ConformError as error:
        row = Row(job.name, reason=str(error), broken=True)
    print(f"Not run: {row.reason}")
    return row


def _previous(name: str, earlier: list[Path]) -> StoredRun | None:
    """The newest night on which this row finished, so that a broken night forgets no finding."""
    for folder in reversed(earlier):
        with contextlib.suppress(ConformError):
            if (stored := StoredRun.open(folder / name)).run.status == "complete":
                return stored
    return None
