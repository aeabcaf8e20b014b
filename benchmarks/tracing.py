"""Runs conform with planted faults, and traces each new finding to those that acted in its program."""

import functools
import hashlib
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness._families.base import Family
from harness._families.registry import FAMILIES
from harness._settings import shipped_cases
from harness._store.reader import StoredRun
from harness._store.records import Finding

HERE = Path(__file__).resolve().parent


def run_planted(
    preload: str, folder: Path, flags: Sequence[str], variables: Mapping[str, str]
) -> tuple[StoredRun, dict[str, set[str]]]:
    """The run, and for each new finding the faults that acted in its minimal case."""
    acted: dict[str, set[str]] = defaultdict(set)
    with tempfile.NamedTemporaryFile("r") as log:
        command = [sys.executable, "-m", "harness", "run", f"--preload={HERE / preload}", f"--out={folder}", *flags]
        environment = {**os.environ, **variables, "MUTANT_LOG": log.name, "PYTHONPATH": str(HERE)}
        subprocess.run(command, env=environment, stdout=subprocess.DEVNULL)
        for name, digest in map(str.split, log):
            acted[digest].add(name)
    stored = StoredRun.open(folder)
    new = [finding for finding in stored.findings() if finding.state == "new"]
    return stored, {finding.id: acted[_digest(finding)] for finding in new}


def _digest(finding: Finding) -> str:
    """Of the text that the workers ran. A finding's `program` is rearranged for reading."""
    family = _family(finding.family)
    return hashlib.sha256(family.subject(family.load(finding.spec)).source.text.encode()).hexdigest()


@functools.cache
def _family(name: str) -> Family[Any]:
    return FAMILIES[name](shipped_cases())
