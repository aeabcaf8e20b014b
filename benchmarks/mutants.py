"""Plants each family's mutants in runs of that family, with known.toml in force, and prints which the search caught.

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
from harness._modes import EAGER, uses_inductor
from harness._passes import load_passes
from harness._store import writer
from harness._store.records import Finding

MOST_COLLECTIVES, MOST_RUNS, MOST_CASES = 4, 3, 3
OPTIONAL = {name for name, each in load_passes(HERE.parent / "cases").passes.items() if not each.by_default}
# A mutant that a finding is due to, and what the finding lacks to count as its catch.
Credits = Iterator[tuple[str, str]]


def alone(finding: Finding, acting: set[str]) -> Credits:
    if len(acting) == 1:
        yield min(acting), ""


def alone_or_in_the_blamed_op(finding: Finding, acting: set[str]) -> Credits:
    yield from ((name, "") for name in acting if len(acting) == 1 or planted_rules.OPS.get(name) in finding.where)


def alone_shrunk_and_blamed(finding: Finding, acting: set[str]) -> Credits:
    flow = TypeAdapter(Flow).validate_python(finding.spec) if finding.family == "dataflow" else Flow(())
    blame = planted_passes.BLAME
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
    "dataflow": Mutants("planted_passes.py", list(planted_passes.BLAME), alone_shrunk_and_blamed, ["--budget=15m"]),
    "dtensor": Mutants(
        "planted_rules.py", planted_rules.NAMES, alone_or_in_the_blamed_op, ["--budget=10m", "--world-sizes=2,3"]
    ),
}


def caught_in_one_run(mutants: Mutants, names: Sequence[str], flags: Sequence[str], folder: Path) -> set[str]:
    traced = run_planted(mutants.preload, folder, flags, {"MUTANTS": ",".join(names)})
    found: dict[str, list[tuple[str, float]]] = {}
    for finding in traced.new_findings():
        for name, lack in mutants.credit(finding, traced.acting(finding)):
            found.setdefault(name, []).append((lack, finding.found_after))
    for name in names:
        lack, seconds = min(found.get(name, [("never alone in a new finding", 0)]))
        print(f"{name:<38}" + (f"MISSED: {lack}" if lack else f"at {seconds:>4.0f} s"), flush=True)
    return {name for name, each in found.items() if not min(each)[0]}


def count_together(mutants: Mutants, flags: Sequence[str], folder: Path) -> int:
    """They hide each other and share the time for triage, so those missed are planted again without the others."""
    left = mutants.names
    for number in range(1, MOST_RUNS + 1):
        caught = caught_in_one_run(mutants, left, flags, folder / f"run{number}")
        left = [name for name in left if name not in caught]
        print(f"{share(len(mutants.names) - len(left), len(mutants.names))} by run {number}", flush=True)
        if not (caught and left):
            break
    return len(mutants.names) - len(left)


def count_singly(mutants: Mutants, flags: Sequence[str], folder: Path) -> int:
    """One search in which they only watch. Each is then planted by itself, in cases where it would have acted."""
    watched = run_planted(mutants.preload, folder / "watched", flags, {"MUTANTS_WATCH": "1"})
    compiled = [each for each in watched.stored.results() if each.mode != EAGER]
    compiled.sort(key=lambda each: (not uses_inductor(each.mode), each.verdict != "pass"))
    acting, caught = [watched.acting(each) for each in compiled], 0
    for name in mutants.names:
        met = [each for each, names in zip(compiled, acting, strict=True) if name in names]
        for number, result in enumerate(met[:MOST_CASES]):
            cases = folder / name / f"case{number}"
            writer.write(cases / "run.json", watched.stored.run.model_dump_json())
            writer.append(cases, writer.RESULTS, result)
            if caught_in_one_run(mutants, [name], [f"--cases-from={cases}"], cases / "run"):
                caught += 1
                break
        if not met:
            print(f"{name:<38}MISSED: no case sets it off", flush=True)
    return caught


def share(caught: int, total: int) -> str:
    return f"{caught} of {total} ({caught / total:.0%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", default="quick")
    parser.add_argument("--families", type=lambda text: text.split(","), default=list(FAMILIES))
    parser.add_argument("--together", action="store_true", help="plant the compiler's mutants in one run too")
    given, others = parser.parse_known_args()
    folder, counts = writer.create_folder(None, "mutants-"), []
    for family in given.families:
        mutants = FAMILIES[family]
        effort = mutants.nightly_flags if given.profile == "nightly" else ()
        flags = [f"--families={family}", f"--profile={given.profile}", *effort, *others]
        # A long program meets several mutants at once, and telling them apart would take all of the run.
        count = count_singly if family == "dataflow" and not given.together else count_together
        counts.append(count(mutants, flags, folder / family))
        print(f"{family}: {share(counts[-1], len(mutants.names))}", flush=True)
    print(f"Caught {share(sum(counts), sum(len(FAMILIES[each].names) for each in given.families))}. Runs: {folder}")


if __name__ == "__main__":
    main()
