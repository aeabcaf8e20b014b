"""`conform bisect`: replays one finding on torch releases until the first bad one is left."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from harness._cli.options import to_options
from harness._errors import ConformError
from harness._run.environments import RELEASES, check_release, has_gpu, interpreter_for
from harness._session.stored_settings import needs_flag, stored_device, with_stored_defaults
from harness._settings import Options, shipped_cases
from harness._store.reader import StoredRun
from harness._store.records import Finding


def main(arguments: argparse.Namespace) -> int:
    stored = StoredRun.open(arguments.run)
    finding = next((each for each in stored.findings() if each.id == arguments.id), None)
    if finding is None:
        raise ConformError(f"{arguments.run} has no finding {arguments.id}; copy an id from its report")
    good, bad = check_release(arguments.good), check_release(arguments.bad)
    if "nightly" in (good, bad) or Version(good) >= Version(bad):
        raise ConformError("--good must be a numbered release older than --bad; swap or correct them")
    flags = _replay_flags(replace(to_options(arguments), only=finding.id), stored, finding)
    if stored_device(stored) == "cuda" and not has_gpu():  # before a CUDA build is fetched
        raise ConformError(f"{arguments.run} ran on CUDA, and this machine has no NVIDIA GPU; bisect on one that has")
    releases = [good, *(r for r in RELEASES if Version(good) < Version(r) < Version(bad)), bad]
    suspects = first_bad(releases, lambda release: _shows(stored, finding, release, flags))
    if len(suspects) > 1:
        raise ConformError(
            f"the first bad release is one of {', '.join(suspects)}; run the repro on those that gave no answer"
        )
    print(f"First bad release: {suspects[0]}")
    return 0


def first_bad(releases: Sequence[str], shows: Callable[[str], bool | None]) -> list[str]:
    """The releases that may be the first bad one: several only if some could not tell."""
    if shows(releases[-1]) is not True:
        raise ConformError(f"the finding does not show on {releases[-1]}; give --bad a release that has it")
    if shows(releases[0]) is not False:
        raise ConformError(f"the finding's case does not pass on {releases[0]}; give --good an older release")
    suspects, unclear = list(releases[1:]), set()
    while untried := [release for release in suspects[:-1] if release not in unclear]:
        middle = untried[len(untried) // 2]
        verdict, at = shows(middle), suspects.index(middle)
        if verdict is None:
            unclear.add(middle)
        else:
            suspects = suspects[: at + 1] if verdict else suspects[at + 1 :]
    return suspects


def _replay_flags(options: Options, stored: StoredRun, finding: Finding) -> list[str]:
    """What a replay would refuse is refused here, before any release is fetched."""
    from harness._families.registry import FAMILIES
    from harness._session.given import check_stored, finding_cases, own_code

    with_stored_defaults(options, stored)
    if not options.preload and (preload := stored.run.settings.get("preload")):
        raise needs_flag(stored, "--preload", preload)
    folder = Path(options.cases).resolve() if options.cases else shipped_cases()
    families = {name: family(folder) for name, family in FAMILIES.items() if name == finding.family}
    check_stored(finding_cases(finding, finding.modes, own_code(options)), finding.world_size, families)
    named = [("cases", options.cases), ("known", options.known), ("preload", options.preload)]
    named += [("config", each) for each in options.config or ()] + [("file", each) for each in options.own_files or ()]
    flags = [f"--{flag}={value}" for flag, value in named if value]
    return flags + ["--fix"] * bool(stored.run.settings.get("fix"))


def _shows(stored: StoredRun, finding: Finding, release: str, flags: Sequence[str]) -> bool | None:
    python = interpreter_for(release, stored_device(stored))
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "harness", "replay", str(stored.folder), finding.id, "--strict", *flags]
        command += ["--python", python, f"--modes={finding.modes[0]}", "--out", folder]
        done = subprocess.run(command, capture_output=True, text=True)
        results = list(StoredRun.open(folder).results()) if (Path(folder) / "run.json").exists() else []
    of_file = finding.family in ("script", "training")  # its case's id changes with the file's path and text
    verdicts = {result.verdict for result in results if of_file or result.case == finding.case}
    shows = True if finding.verdict in verdicts else False if verdicts and verdicts <= {"pass", "graph-break"} else None
    answer = {True: "bad", False: "good", None: f"cannot tell ({', '.join(verdicts) or done.stderr.strip()})"}[shows]
    print(f"{release}: {answer}", flush=True)
    return shows
