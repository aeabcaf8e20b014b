"""`conform matrix`: every row of a TOML file that this machine can run, and one page over them."""

import argparse
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, model_validator

from harness._cli.options import duration
from harness._errors import ConformError
from harness._report import nights
from harness._report.index import Night, Row, write_diff, write_index
from harness._run.environments import Unavailable, check_release, has_gpu, has_tpu, interpreter_for
from harness._settings import PROFILES, fresh_seed
from harness._store import writer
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
    torch: Annotated[list[Annotated[str, AfterValidator(_release)]], BeforeValidator(_listed)] = []
    python: Annotated[str, Field(min_length=1)] | None = None
    name: Annotated[str, Field(pattern=r"^\w[\w.+-]*$")] = "own"
    baseline: Annotated[str, Field(min_length=1)] | None = None
    fix: Annotated[list[bool], BeforeValidator(_listed), Field(min_length=1)] = [False]
    backend: Annotated[str, Field(pattern=r"^\w+$")] | None = None
    world_sizes: list[PositiveInt] = []
    select: str | None = None

    @model_validator(mode="after")
    def _has_one_build(self) -> "_Rows":
        if bool(self.torch) == bool(self.python):
            raise ValueError("give a row either `torch`, for releases, or `python`, for a build of your own")
        return self


class Matrix(BaseModel):
    """See docs/nightly.md."""

    model_config = ConfigDict(extra="forbid")

    format: Literal[1] = 1
    profile: Literal["quick", "nightly"] = "nightly"
    budget: Annotated[float, BeforeValidator(_seconds)] | None = None
    keep: Annotated[int, Field(strict=True, gt=0)] | None = None
    row: list[_Rows] = Field(min_length=1)


@dataclass(frozen=True)
class Job:
    name: str
    device: str
    torch: str
    flags: list[str]
    python: str | None = None


def jobs(matrix: Matrix, folder: Path = Path()) -> Iterator[Job]:
    """Paths start from `folder`. A row of a release is held to that release, unless it names another baseline."""

    def located(name: str) -> str:
        return str(folder / Path(name).expanduser()) if "/" in name else name

    seed = PROFILES[matrix.profile].seed
    seed = fresh_seed() if seed is None else seed  # one for the night, so that its rows draw the same cases
    for rows in matrix.row:
        flags = [f"--profile={matrix.profile}", f"--seed={seed}", f"--device={rows.device}"]
        flags += [f"--backend={rows.backend}"] if rows.backend else []
        flags += [f"--world-sizes={','.join(map(str, rows.world_sizes))}"] if rows.world_sizes else []
        flags += ["-k", rows.select] if rows.select else []
        for torch in rows.torch or [rows.name]:
            baseline = rows.baseline or (torch if rows.torch and torch != "nightly" else None)
            held = [f"--baseline={located(baseline)}"] if baseline else []
            for fix in rows.fix:
                name = "-".join(filter(None, [rows.device, rows.backend, torch, "fix" * fix]))
                yield Job(
                    name, rows.device, torch, flags + held + ["--fix"] * fix, rows.python and located(rows.python)
                )


def main(arguments: argparse.Namespace) -> int:
    matrix = read_toml(Path(arguments.file), Matrix)
    globs = (arguments.only or "*").split(",")
    chosen = [
        job
        for job in jobs(matrix, Path(arguments.file).absolute().parent)
        if any(fnmatchcase(job.name, glob) for glob in globs)
    ]
    names = [job.name for job in chosen]
    if not chosen:
        raise ConformError(
            f"--only {arguments.only} matches no row; use one of {', '.join(j.name for j in jobs(matrix))}"
        )
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise ConformError(f"{arguments.file} has the row {repeated} twice; remove one")
    root = Path(arguments.out).absolute()
    if arguments.history and not arguments.collect:
        raise ConformError("--history is for --collect; a matrix finds its own earlier nights in --out")
    now = datetime.now(timezone.utc).strftime("%Y%m%d-%H%M%S")
    if arguments.collect:
        rows = nights.collect(Path(arguments.collect), names)
        folder = writer.create_folder(str(root))
        history = nights.trend(nights.folders(Path(arguments.history))) if arguments.history else []
        night = write_index(folder, rows, history, name=now)
    else:
        folder = writer.create_folder(str(root / now))
        with nights.lock(folder):
            night = _run_night(chosen, arguments.budget or matrix.budget, matrix.keep, arguments.job, folder)
    broken = ", ".join(row.name for row in night.rows if row.broken)
    print(f"\n{night.new} new, {night.old} old and {night.known} known findings. Index: {folder / 'index.html'}")
    if broken:
        print(f"conform: these rows broke: {broken}; the index says why", file=sys.stderr)
    return night.exit_code


def _run_night(chosen: list[Job], budget: float | None, keep: int | None, job_id: str, tonight: Path) -> Night:
    """The index is written before each row, so that it is true whenever the night is killed."""
    stored = [folder for folder in nights.folders(tonight.parent) if folder != tonight]
    attempts = nights.attempts(job_id, stored)
    earlier = [folder for folder in stored if folder not in attempts]
    index = partial(write_index, tonight, history=nights.trend(earlier), job=job_id, prunable=bool(keep))
    rows = [Row(job.name, reason="the night did not get to it", broken=True) for job in chosen]
    for at, job in enumerate(chosen):
        rows[at] = Row(job.name, reason="it started and has not finished", broken=True)
        index(rows, finished=False)
        if at == 0:
            writer.point(tonight.parent / "latest", tonight)
            if keep:
                nights.prune(earlier, keep - 1)
        rows[at] = _run(job, budget, tonight, earlier, attempts)
    return index(rows)


def _run(job: Job, budget: float | None, tonight: Path, earlier: list[Path], attempts: list[Path]) -> Row:
    """What earlier `attempts` at this night found is replayed, but the diff is with the night before them."""
    print(f"\n== {job.name}", flush=True)
    try:
        if job.device == "cuda" and not has_gpu():
            raise Unavailable("this machine has no NVIDIA GPU")
        if job.device == "tpu" and not has_tpu():
            raise Unavailable("this machine has no TPU")
        carried = nights.to_carry(job.name, earlier)
        previous = next((each for each in carried if each.run.status == "complete"), None)
        carried = [*nights.to_carry(job.name, attempts), *carried]
        command = [sys.executable, "-m", "harness", "run", *job.flags, f"--out={tonight / job.name}"]
        command += [f"--python={job.python or interpreter_for(job.torch, job.device)}"]
        command += [f"--budget={budget}"] * bool(budget) + [f"--carry={each.folder}" for each in carried]
        done = subprocess.run(command, stderr=subprocess.PIPE, text=True, errors="replace")
        if not (tonight / job.name / "run.json").exists():
            raise ConformError(done.stderr.strip().removeprefix("conform: ") or f"it died with code {done.returncode}")
        print(done.stderr, end="", file=sys.stderr)
        stored = nights.open_run(tonight / job.name)
        diff = write_diff(previous, stored, stored.folder) if previous else None
        return Row(job.name, stored, broken=stored.run.status != "complete", diff=diff)
    except ConformError as error:
        broken = not isinstance(error, Unavailable)
        print(f"{'Broken' if broken else 'Not run'}: {error}")
        return Row(job.name, reason=str(error), broken=broken)
