"""Plants each family's mutants in a run of that family, with known.toml in force, and prints which the search caught.

Mutants hide each other and share the time for triage, so those that a run misses are planted again without the others.
Other arguments go to `conform run`.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import planted  # noqa: F401  (it lists its mutants in planting.NAMES)
import planted_passes
import planted_rules
import planting
from pydantic import TypeAdapter
from tracing import HERE, run_planted

from harness._families.dataflow.flow import Flow
from harness._passes import load_passes
from harness._store import writer
from harness._store.records import Finding

MOST_COLLECTIVES, MOST_RUNS = 4, 3
OPTIONAL = {name for name, each in load_passes(HERE.parent / "cases").passes.items() if not each.by_default}
# A mutant that a finding is due to, and what the finding lacks to count as its catch.
Credits = Iterator[tuple[str, str]]


def alone(finding: Finding, acting: set[str]) -> Credits:
    if len(acting) == 1:
        yield min(acting), ""


def alone_or_in_the_blamed_op(finding: Finding, acting: set[str]) -> Credits:
    yield from ((name, "") for name in acting if len(acting) == 1 or planted_rules.OPS.get(name) in finding.where)


def alone_shrunk_and_blamed(finding: Finding, acting: set[str]) -> Credits:
    flow, blame = TypeAdapter(Flow).validate_python(finding.spec), planted_passes.BLAME
    # The same program may have run under other passes while it was shrunk.
    for name, _ in alone(finding, {name for name in acting if blame[name] not in OPTIONAL - flow.passes.keys()}):
        if len(flow.calls) > MOST_COLLECTIVES:
            yield name, f"shrunk only to {len(flow.calls)} collectives"
        elif finding.where[:1] != [blame[name]] * bool(blame[name]):
            yield name, f"blamed on {finding.where[:1] or 'no pass'}"
        else:
            yield name, ""


@dataclass(frozen=True)
class Mutants:
    preload: str
    names: Sequence[str]
    credit: Callable[[Finding, set[str]], Credits]
    nightly_flags: Sequence[str]  # at most the family's share of the nightly profile's hour


FAMILIES = {
    "collective": Mutants("planted.py", planting.NAMES, alone, ["--budget=20m", "--world-sizes=2,3"]),
    "dataflow": Mutants("planted_passes.py", list(planted_passes.BLAME), alone_shrunk_and_blamed, ["--budget=10m"]),
    "dtensor": Mutants(
        "planted_rules.py", planted_rules.NAMES, alone_or_in_the_blamed_op, ["--budget=10m", "--world-sizes=2,3"]
    ),
}


def caught_in_one_run(family: str, names: Sequence[str], flags: Sequence[str], folder: Path) -> set[str]:
    mutants = FAMILIES[family]
    stored, culprits = run_planted(mutants.preload, folder, flags, {"MUTANTS": ",".join(names)})
    found: dict[str, list[tuple[str, float]]] = {}
    for finding in (each for each in stored.findings() if each.id in culprits and each.family == family):
        for name, lack in mutants.credit(finding, culprits[finding.id]):
            found.setdefault(name, []).append((lack, finding.found_after))
    for name in names:
        lack, seconds = min(found.get(name, [("never alone in a new finding", 0)]))
        print(f"{name:<38}" + (f"MISSED: {lack}" if lack else f"at {seconds:>4.0f} s"))
    return {name for name, each in found.items() if not min(each)[0]}


def share(caught: int, total: int) -> str:
    return f"{caught} of {total} ({caught / total:.0%})"


def count_caught(family: str, flags: Sequence[str], folder: Path) -> int:
    names = left = FAMILIES[family].names
    for number in range(1, MOST_RUNS + 1):
        caught = caught_in_one_run(family, left, flags, folder / f"{family}{number}")
        left = [name for name in left if name not in caught]
        print(f"{family}: {share(len(names) - len(left), len(names))} by run {number}", flush=True)
        if not (caught and left):
            break
    return len(names) - len(left)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", default="quick")
    parser.add_argument("--families", type=lambda text: text.split(","), default=list(FAMILIES))
    given, others = parser.parse_known_args()
    folder, caught = writer.create_folder(None, "mutants-"), 0
    for family in given.families:
        effort = FAMILIES[family].nightly_flags if given.profile == "nightly" else ()
        caught += count_caught(family, [f"--families={family}", f"--profile={given.profile}", *effort, *others], folder)
    print(f"Caught {share(caught, sum(len(FAMILIES[family].names) for family in given.families))}. Runs: {folder}")


if __name__ == "__main__":
    main()
