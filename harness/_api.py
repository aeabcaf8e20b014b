"""`harness.check`: `conform check` as a function, for a project's own tests."""

import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path

from harness._errors import ConformError
from harness._store.reader import StoredRun


@dataclass(frozen=True)
class Finding:
    """One way in which a file fails. `where` names modules, parameters or `file:line`, the likeliest cause first."""

    id: str
    title: str
    verdict: str
    modes: list[str]
    world_size: int
    message: str
    where: list[str]
    whose: str
    repro: Path
    report: Path

    def __str__(self) -> str:
        where = f"where: {', '.join(self.where[:5])}" * bool(self.where)
        return "\n  ".join(filter(None, [self.title, self.message, where, self.whose, f"report: {self.report}"]))


def check(
    *files: str | PathLike[str],
    world_sizes: Sequence[int] | None = None,
    modes: Sequence[str] | None = None,
    steps: int | None = None,
    dtype: object = None,
    device: str | None = None,
    config: Mapping[str, object] | None = None,
    preload: str | PathLike[str] | None = None,
    out: str | PathLike[str] | None = None,
    flags: Sequence[str] = (),
) -> list[Finding]:
    """Check training files or program files. An empty list means that every one was judged in every mode, and is right.

    The arguments are the command's flags; `flags` takes any others as they are typed. The run folder is `out`, or
    else a new temporary one. Raises ConformError if there is no finding, but not all could be judged.
    """
    folder = Path(tempfile.mkdtemp(prefix="conform-") if out is None else out).absolute()
    given = {
        "world-sizes": _listed(world_sizes),
        "modes": _listed(modes),
        "steps": steps,
        "dtype": dtype and str(dtype).removeprefix("torch."),
        "device": device,
        "preload": preload and fspath(preload),
        "out": folder,
        "python": sys.executable,
    }
    arguments = [f"--{flag}={value}" for flag, value in given.items() if value is not None]
    arguments += [f"--config={name}={value!r}" for name, value in (config or {}).items()]
    # A process of its own: the caller may be inside pytest, or hold a process group.
    command = [sys.executable, "-m", "harness", "check", *arguments, *flags, "--", *(fspath(file) for file in files)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode not in (0, 1) or not (folder / "run.json").exists():
        unknown = [line for line in done.stdout.splitlines() if line.startswith("unknown ")]
        causes = [line.removeprefix("conform: ") for line in (*done.stderr.splitlines(), *unknown)]
        raise ConformError("\n".join(causes) or f"conform check ended with code {done.returncode}")
    report = folder / "report.html"
    return [
        Finding(f.id, f.title, f.verdict, f.modes, f.world_size, f.message, f.where, f.whose, folder / f.repro, report)
        for f in StoredRun.open(folder).findings()
    ]


def _listed(values: object) -> str | None:
    if values is None:
        return None
    return ",".join(map(str, values)) if isinstance(values, Sequence) and not isinstance(values, str) else str(values)
