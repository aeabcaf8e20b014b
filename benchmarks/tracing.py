"""Runs conform with planted faults, and traces each case to those that acted in its program."""

import functools
import hashlib
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness._families.base import Family
from harness._families.registry import FAMILIES
from harness._settings import shipped_cases
from harness._store.reader import StoredRun
from harness._store.records import Finding, Result

HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Traced:
    stored: StoredRun
    by_digest: Mapping[str, set[str]]

    def acting(self, record: Finding | Result) -> set[str]:
        """The log goes by the text that the workers ran. A finding's `program` is rearranged for reading."""
        family = _family(record.family)
        text = family.subject(family.load(record.spec)).source.text
        return self.by_digest.get(hashlib.sha256(text.encode()).hexdigest(), set())

    def new_findings(self) -> list[Finding]:
        return [finding for finding in self.stored.findings() if finding.state == "new"]


def run_planted(preload: str, folder: Path, flags: Sequence[str], variables: Mapping[str, str]) -> Traced:
    acted: dict[str, set[str]] = defaultdict(set)
    with tempfile.NamedTemporaryFile("r") as log:
        command = [sys.executable, "-m", "harness", "run", f"--preload={HERE / preload}", f"--out={folder}", *flags]
        environment = {**os.environ, **variables, "MUTANT_LOG": log.name, "PYTHONPATH": str(HERE)}
        subprocess.run(command, env=environment, stdout=subprocess.DEVNULL)
        for name, digest in map(str.split, log):
            acted[digest].add(name)
    return Traced(StoredRun.open(folder), acted)


@functools.cache
def _family(name: str) -> Family[Any]:
    return FAMILIES[name](shipped_cases())
