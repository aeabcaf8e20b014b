"""Plants the mutants of Inductor in one run of the dataflow family, and prints which it caught.

A mutant is caught if it alone acts in the minimal case of a new finding, that case has at most four collectives, and
the finding names the mutant's pass first. A run spends most of its time shrinking them, so those that it misses are
planted again, without the others. Arguments go to `conform run`.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from planted_passes import BLAME
from pydantic import TypeAdapter
from tracing import HERE, run_planted

from harness._families.dataflow.flow import Flow
from harness._passes import load_passes
from harness._store import writer
from harness._store.records import Finding

MOST_COLLECTIVES, MOST_RUNS = 4, 3
OPTIONAL = {name for name, each in load_passes(HERE.parent / "cases").passes.items() if not each.by_default}


def shortfall(finding: Finding, collectives: int, blame: str) -> str:
    if collectives > MOST_COLLECTIVES:
        return f"shrunk only to {collectives} collectives"
    return f"blamed on {finding.where[:1] or 'no pass'}" if finding.where[:1] != [blame] * bool(blame) else ""


def caught_in_one_run(names: Sequence[str], folder: Path) -> set[str]:
    flags = ["--families=dataflow", "--profile=nightly", "--budget=10m", *sys.argv[1:]]
    stored, culprits = run_planted("planted_passes.py", folder, flags, {"MUTANTS": ",".join(names)})
    found: dict[str, list[tuple[str, float, int]]] = {}
    for finding in stored.findings():
        flow = TypeAdapter(Flow).validate_python(finding.spec) if finding.family == "dataflow" else Flow(())
        # The same program may have run under other passes while it was shrunk.
        acted = {name for name in culprits.get(finding.id, ()) if BLAME[name] not in OPTIONAL - flow.passes.keys()}
        if len(acted) == 1:
            (name,), size = acted, len(flow.calls)
            found.setdefault(name, []).append((shortfall(finding, size, BLAME[name]), finding.found_after, size))
    for name in names:
        fault, seconds, size = min(found.get(name, [("never alone in a finding", 0, 0)]))
        print(f"{name:<38}" + (f"MISSED: {fault}" if fault else f"at {seconds:>4.0f} s, with {size} collectives"))
    return {name for name, each in found.items() if not min(each)[0]}


def main() -> None:
    folder, left = writer.create_folder(None, "pass-mutants-"), list(BLAME)
    for number in range(1, MOST_RUNS + 1):
        caught = caught_in_one_run(left, folder / f"run{number}")
        left = [name for name in left if name not in caught]
        total = len(BLAME) - len(left)
        print(f"Caught {total} of {len(BLAME)} ({total / len(BLAME):.0%}) by run {number}, in {folder}", flush=True)
        if not (caught and left):
            return


if __name__ == "__main__":
    main()
