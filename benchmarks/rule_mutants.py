"""Plants the mutants of DTensor in one run of its family, and prints which it caught.

A mutant is caught if it acts in the minimal case of a new finding: alone, or in the op that the finding blames.
Arguments go to `conform run`.
"""

import sys

from planted_rules import NAMES, OPS
from tracing import run_planted

from harness._store import writer

FLAGS = ("--families=dtensor", "--profile=nightly", "--world-sizes=2,3", "--budget=10m")


def main() -> None:
    folder = writer.create_folder(None, "rule-mutants-") / "run"
    stored, culprits = run_planted("planted_rules.py", folder, [*FLAGS, *sys.argv[1:]], {})
    caught: dict[str, str] = {}
    for finding in sorted(stored.findings(), key=lambda finding: finding.found_after):
        acting = culprits.get(finding.id, set())
        for name in [name for name in acting if len(acting) == 1 or OPS.get(name, "?") in finding.where]:
            caught.setdefault(name, f"at {finding.found_after:>4.0f} s, blamed on {finding.where[:1]}")
    for name in NAMES:
        print(f"{name:<34}{caught.get(name, 'MISSED')}")
    print(f"Caught {len(caught)} of {len(NAMES)} ({len(caught) / len(NAMES):.0%}). Run: {folder}")


if __name__ == "__main__":
    main()
