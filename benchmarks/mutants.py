"""Plants every mutant in one ordinary run, with known.toml in force, and prints which the search caught.

A mutant is caught if it is the only one that acts in the minimal case of a new finding. Mutants can hide
each other in one run, so the share is a lower bound. Arguments go to `conform run`.
"""

import hashlib
import os
import runpy
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from harness._store import writer
from harness._store.reader import StoredRun

PLANTED = Path(__file__).with_name("planted.py")


def main() -> None:
    folder = writer.create_folder(None, "mutants-") / "run"
    acted: dict[str, set[str]] = defaultdict(set)
    with tempfile.NamedTemporaryFile("r") as log:
        command = [
            sys.executable,
            "-m",
            "harness",
            "run",
            f"--preload={PLANTED}",
            f"--out={folder}",
            *sys.argv[1:],
        ]
        subprocess.run(command, env={**os.environ, "MUTANT_LOG": log.name}, stdout=subprocess.DEVNULL)
        for name, digest in map(str.split, log):
            acted[digest].add(name)
    stored = StoredRun.open(folder)
    culprits = {
        f.id: acted[hashlib.sha256(f.program.encode()).hexdigest()] for f in stored.findings() if f.state == "new"
    }
    seconds = {finding.id: finding.found_after for finding in stored.findings()}
    tried: Counter[str] = Counter()
    caught: dict[str, str] = {}
    for result in stored.results():
        tried[result.op] += 1
        if len(names := culprits.get(result.finding or "", set())) == 1:
            when = f"at {seconds[result.finding or '']:>4.0f} s, after {tried[result.op]:>4} cases of {result.op}"
            caught.setdefault(min(names), when)
    planted = runpy.run_path(str(PLANTED))["NAMES"]
    for name in planted:
        print(f"{name:<28}{caught.get(name, 'MISSED')}")
    print(f"Caught {len(caught)} of {len(planted)} ({len(caught) / len(planted):.0%}). Run: {folder}")


if __name__ == "__main__":
    main()
