"""Plants every mutant in one ordinary run, with known.toml in force, and prints which the search caught.

A mutant is caught if it is the only one that acts in the minimal case of a new finding. Mutants can hide
each other in one run, so the share is a lower bound. Arguments go to `conform run`.
"""

import sys
from collections import Counter

import planted  # noqa: F401  (it lists its mutants in NAMES)
from planting import NAMES
from tracing import run_planted

from harness._store import writer


def main() -> None:
    folder = writer.create_folder(None, "mutants-") / "run"
    stored, culprits = run_planted("planted.py", folder, sys.argv[1:], {})
    seconds = {finding.id: finding.found_after for finding in stored.findings()}
    tried: Counter[str] = Counter()
    caught: dict[str, str] = {}
    for result in stored.results():
        tried[result.op] += 1
        if len(names := culprits.get(result.finding or "", set())) == 1:
            when = f"at {seconds[result.finding or '']:>4.0f} s, after {tried[result.op]:>4} cases of {result.op}"
            caught.setdefault(min(names), when)
    for name in NAMES:
        print(f"{name:<28}{caught.get(name, 'MISSED')}")
    print(f"Caught {len(caught)} of {len(NAMES)} ({len(caught) / len(NAMES):.0%}). Run: {folder}")


if __name__ == "__main__":
    main()
