"""Whether a second fault can hide behind a known one.

Each twin is planted by itself, and gets only cases that its entry covers: the witness and the first that the search
draws. It is found if it acts in the minimal case of a new finding. Arguments are parts of the entries' ids.
"""

import sys
from itertools import islice
from pathlib import Path

from tracing import run_planted
from twins import TWINS

from harness._backends import make_backend
from harness._families.collective.family import Collectives
from harness._modes import uses_inductor
from harness._run.environments import DEFAULT_RELEASE
from harness._search.draws import space_on, stream
from harness._settings import shipped_cases
from harness._store import writer
from harness._store.records import Result, Run
from harness._triage.known import Entry, load_known

BACKEND = make_backend("cpu", None)
CASES, INDUCTOR_CASES, DRAWS = 12, 3, 3000


def silent_entries() -> list[Entry]:
    entries = load_known(shipped_cases() / "known.toml")
    entries = [entry for entry in entries if entry.family == Collectives.name]
    return [e for e in entries if "wrong" in e.verdicts and e.covers_backend("gloo") and e.was_seen_on(DEFAULT_RELEASE)]


def store_cases(entry: Entry, mode: str, folder: Path) -> None:
    family = Collectives(shipped_cases())
    op = entry.witness.calls[-1].op
    drawn = islice(stream(family.cases(space_on(BACKEND, op, 2)), "0"), DRAWS)
    covered = islice(
        (p for p in drawn if entry.covers_calls(p.traits)), INDUCTOR_CASES if uses_inductor(mode) else CASES
    )
    run = Run(seed=0, status="complete", environment={"device": "cpu"})
    writer.write(folder / "run.json", run.model_dump_json())
    for subject in (family.subject(entry.witness), *covered):
        facts = {"case": subject.id, "op": op, "world_size": subject.world_size, "spec": subject.spec}
        facts |= {"dynamic": "", "dtype": ""}
        writer.append(
            folder, writer.RESULTS, Result.model_validate({**facts, "mode": mode, "verdict": "pass", "seconds": 0})
        )


def is_found(entry: Entry, folder: Path) -> bool:
    mode = next(filter(entry.covers_mode, BACKEND.modes))
    store_cases(entry, mode, folder / "cases")
    flags = [f"--cases-from={folder / 'cases'}", f"--modes={mode}"]
    traced = run_planted("twins.py", folder / "run", flags, {"TWIN": entry.id})
    return any(map(traced.acting, traced.new_findings()))


def main() -> None:
    folder = writer.create_folder(None, "twins-")
    entries = [entry for entry in silent_entries() if any(part in entry.id for part in sys.argv[1:] or [""])]
    found = 0
    for entry in entries:
        is_new = entry.id in TWINS and is_found(entry, folder / entry.id)
        found += is_new
        print(f"{'new' if is_new else 'HIDDEN':<8}{entry.id}", flush=True)
    print(f"{found} of {len(entries)} twins came out as new ({found / len(entries):.0%}). Runs: {folder}")


if __name__ == "__main__":
    main()
