"""How tight each entry is: of the cases of a run of a stock release that it selects, the share that fail.

An entry with `step` selects a case that takes such a step, harmful or not, so each case on DTensors runs again.
"""

import argparse
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from fnmatch import fnmatchcase

from harness._backends import make_backend
from harness._families.dtensor.audit import every_step, recorded
from harness._families.registry import FAMILIES
from harness._families.subject import Subject
from harness._known.entries import Entry, load_known
from harness._known.matcher import selects
from harness._modes import EAGER
from harness._patterns import all_hold
from harness._run.environments import stock_interpreter
from harness._run.pool import Pool
from harness._session.given import own_code
from harness._session.plan import make_plan
from harness._settings import Options, shipped_cases
from harness._store.reader import StoredRun
from harness._store.records import Result
from harness._trials.executor import Executor

FEWEST = 5  # cases, below which a share says little


def selecting(entries: Sequence[Entry], subject: Subject, result: Result, executor: Executor) -> Iterator[Entry]:
    steps = []
    if subject.expected.sharded and result.mode == EAGER and result.verdict not in ("hang", "crash"):
        outcome = executor.run_patched(replace(subject, source=recorded(subject.source, most=None, raises=True)))
        steps = every_step(outcome)
    for entry in (entry for entry in entries if selects(entry, subject, result.mode, partly_eager=False)):
        named = (s for s in steps if any(fnmatchcase(name, glob) for name in (s.op, s.rule) for glob in entry.where))
        traits = [each for each in entry.step if not each.startswith("harm=")]
        fired = not subject.source.long or result.verdict != "pass" or {*result.fired} >= {*entry.where}
        if any(all_hold(traits, step.traits) for step in named) if entry.step else fired:
            yield entry


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="of one stock release, on Gloo and the CPU")
    runs = [StoredRun.open(folder) for folder in parser.parse_args().runs]
    release = runs[0].run.environment["torch"].partition("+")[0]
    known = load_known(shipped_cases() / "known.toml")
    entries = [entry for entry in known if entry.covers_backend("gloo", "cpu") and entry.was_seen_on(release)]
    families, own = {name: family(shipped_cases()) for name, family in FAMILIES.items()}, own_code(Options())
    results = {(each.case, each.mode): each for stored in runs for each in stored.results() if each.asked}
    judged = [each for each in results.values() if each.verdict not in ("unsupported", "unknown") and not each.fix]
    sizes = sorted({each.world_size for each in judged})
    plan = make_plan(Options(python=stock_interpreter(release, "cpu"), world_sizes=sizes, modes=[EAGER]))
    backend, selected, failing = make_backend("cpu", None), Counter[str](), Counter[str]()
    with closing(Pool(plan, backend, 0, print)) as pool:
        executor = Executor(pool, backend, plan)
        for result in sorted(judged, key=lambda each: each.world_size):
            family = families[result.family]
            for entry in selecting(entries, family.subject(family.load(result.spec, own)), result, executor):
                selected[entry.id] += 1
                failing[entry.id] += bool(result.finding)
    shares = {name: failing[name] / count for name, count in selected.items() if count >= FEWEST}
    for name in sorted(shares, key=shares.__getitem__):
        print(f"{shares[name]:>4.0%} of {selected[name]:<5}{name}")
    tight = sum(share > 0.5 for share in shares.values())
    print(f"{tight} of the {len(shares)} entries that select {FEWEST} cases or more are tight; {len(entries)} apply.")


if __name__ == "__main__":
    main()
