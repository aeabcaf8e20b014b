"""Whether a second fault can hide beneath a known one. No plant is written for one entry.

In a copy of torch, the calls that an entry selects get a changed result, or abort or hang where they would raise.
A case that shows the entry's fault is then triaged, with the stock release as the baseline. It must be new.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from harness._families.dtensor.audit import every_step, recorded
from harness._families.registry import FAMILIES
from harness._families.subject import Subject
from harness._families.training import Trainings
from harness._known.control import run_on
from harness._known.entries import Entry, load_known
from harness._known.matcher import describes, selects
from harness._known.steps import Auditor
from harness._modes import EAGER
from harness._run.builds import DEFAULT_RELEASE
from harness._run.environments import stock_interpreter
from harness._search.draws import space_on, stream
from harness._session import lifecycle
from harness._session.engine import Engine
from harness._session.plan import make_plan
from harness._settings import Options, shipped_cases
from harness._store.reader import StoredRun
from harness._trials.failure import Failure

DRAWS, TRIED = 4000, {True: 200, False: 12}  # to find a silent case if the example is loud; in eager or not
LOUD_EVERY = 5  # of the entries for errors in eager
HOUR = 3600


def planted_copy(python: str, folder: Path) -> str:
    subprocess.run(["cp", "-a", "--link", Path(python).parent.parent, folder], check=True)
    (start,) = folder.glob("lib/*/site-packages/torch/__init__.py")
    text = start.read_text()
    start.unlink()  # it is a link to the stock file
    start.write_text(f"{text}\nimport torch._beneath\n")
    start.with_name("_beneath.py").write_text(Path(__file__).with_name("beneath_in_torch.py").read_text())
    return str(folder / "bin" / "python")


class Bench:
    def __init__(self, release: str, entries: list[Entry], folder: Path) -> None:
        self._folder, self._entry = folder, None
        os.environ["PLANTS"] = str(folder)
        self._describe("none", [], "")
        python = planted_copy(stock_interpreter(release, "cpu"), folder / "env")
        plan = lifecycle.begin(
            make_plan(Options(python=python, baseline=release, world_sizes=[2, 3, 4], budget=4 * HOUR))
        )
        families = {name: family(shipped_cases()) for name, family in FAMILIES.items()}
        self.engine = Engine(plan, families, entries, 0, lambda _: None)
        self.engine.clock.triage_seconds = 2 * HOUR  # so each plant gets only a brief shrink
        self._trial = self.engine.executor.trial
        self.engine.executor.trial = self._marked_trial  # type: ignore[method-assign]

    def _marked_trial(self, subject: Subject, mode: str, **keywords: Any) -> Any:
        mark = self._folder / "selected"
        mark.touch() if self._entry and selects(self._entry, subject, mode, partly_eager=True) else mark.unlink(True)
        return self._trial(subject, mode, **keywords)

    def _describe(self, place: str, names: list[str], harm: str) -> None:
        (self._folder / "plant.json").write_text(json.dumps({"place": place, "names": names, "harm": harm}))

    def _plant(self, entry: Entry | None, place: str, names: list[str], harm: str) -> None:
        self._entry = entry  # type: ignore[assignment]
        self._describe(place, names, harm)
        self.engine.executor.pool.refresh()

    def _run(self, subject: Subject, mode: str) -> Failure:
        return Failure(subject, mode, run_on(self.engine.executor, self.engine.families, subject, mode, "once"))

    def _cases(self, entry: Entry, mode: str) -> Iterator[Subject]:
        family, plan = self.engine.families[entry.family], self.engine.plan
        if isinstance(family, Trainings):
            return (each for each in map(family.subject, family.shipped(plan)) if each.op in entry.ops)
        example = self.engine.known.witness(entry)
        space = space_on(self.engine.executor.backend, example.op, example.world_size)
        drawn = islice(stream(family.cases(space), "0"), 0 if example.source.long else DRAWS)
        return chain(
            [example], islice((e for e in drawn if selects(entry, e, mode, partly_eager=False)), TRIED[mode == EAGER])
        )

    def _places(self, failure: Failure, harm: str) -> Iterator[tuple[str, list[str]]]:
        """The nearest to the fault first."""
        subject = failure.subject
        steps = Auditor(self.engine.executor, self.engine.families).audit(failure, patient=False).steps
        taken = []
        if subject.expected.sharded:
            source = recorded(subject.source, most=None, raises=True)
            taken = every_step(self.engine.executor.run_patched(replace(subject, source=source)))
        for names in ([step.op for step in steps[:1]], [step.op for step in taken[-1:]]):
            if ops := [name for name in names if name.startswith("aten.")]:
                yield "sharded op", ops
        if harm == "value":
            yield "kernels", []
        if subject.family == "collective" and failure.mode == EAGER:
            yield "function", list(subject.source.requires[:1])

    def outcome(self, entry: Entry, harm: str) -> str:
        self._plant(None, "none", [], "")
        mode, verdict = next(filter(entry.covers_mode, self.engine.plan.modes)), "wrong" if harm == "value" else "error"
        failures = (self._run(subject, mode) for subject in self._cases(entry, mode))
        shown = (each for each in failures if each.judgement.verdict == verdict)
        if not (stock := next((each for each in shown if entry.step or describes(entry, each)), None)):
            return "no such case"
        for place, names in list(self._places(stock, harm)):
            self._plant(entry, place, names, harm)
            if _recorded(planted := self._run(stock.subject, mode)) != _recorded(stock):
                return self._triaged(planted)
        return "no effect"

    def _triaged(self, failure: Failure) -> str:
        subject, family = failure.subject, self.engine.families[failure.subject.family]
        if isinstance(family, Trainings):
            self.engine.checks.judge(family, subject, [failure.mode])
        else:
            self.engine.check(subject, failure.mode, always=True)
        stored = StoredRun.open(self.engine.plan.folder)
        result = [each for each in stored.results() if each.case == subject.id][-1]
        state = next((each.state for each in stored.findings() if each.id == result.finding), result.verdict)
        return "masked" if result.masked and state != "new" else state


def _recorded(failure: Failure) -> object:
    outcome = failure.judgement.outcome
    values = outcome.parts or {rank: reply["rounds"] for rank, reply in outcome.replies.items()}
    return failure.judgement.verdict, values if failure.judgement.verdict == "wrong" else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ids", nargs="*", help="parts of the entries' ids")
    parser.add_argument("--torch", default=DEFAULT_RELEASE, metavar="RELEASE")
    given, entries = parser.parse_args(), load_known(shipped_cases() / "known.toml")
    here = [e for e in entries if e.covers_backend("gloo", "cpu") and e.was_seen_on(given.torch)]
    loud = [entry for entry in here if entry.verdicts[0] == "error" and entry.covers_mode(EAGER)][::LOUD_EVERY]
    plants = [(entry, "value") for entry in here if "wrong" in entry.bare_verdicts]
    plants += [(entry, "hang" if at % 3 == 2 else "crash") for at, entry in enumerate(loud)]
    counts: dict[bool, Counter[str]] = {True: Counter(), False: Counter()}
    beside = Path(stock_interpreter(given.torch, "cpu")).parents[2]  # links need the same file system
    with tempfile.TemporaryDirectory(prefix=".beneath-", dir=beside) as folder:
        bench = Bench(given.torch, entries, Path(folder))
        try:
            for entry, harm in (each for each in plants if any(part in each[0].id for part in given.ids or [""])):
                counts[harm == "value"][outcome := bench.outcome(entry, harm)] += 1
                print(f"{outcome:<14}{harm:<7}{entry.id}", flush=True)
        finally:
            bench.engine.close()
            lifecycle.finish(bench.engine.plan, "complete")
    for silent, own in counts.items():
        print(
            "Changed results:" if silent else "Crashes and hangs:", ", ".join(f"{n} {k}" for k, n in own.most_common())
        )
    sys.exit(any(own["known"] or own["old"] for own in counts.values()))


if __name__ == "__main__":
    main()
