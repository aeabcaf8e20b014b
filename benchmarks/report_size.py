"""Builds the report of a made-up run of 200,000 results, and opens it in Chromium."""

import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

from playwright.sync_api import sync_playwright

from harness._families.base import Space
from harness._families.collective.family import Collectives
from harness._modes import Verdict
from harness._search.draws import stream
from harness._settings import shipped_cases
from harness._store import writer
from harness._store.records import Finding, Result, Run

RESULTS = 200_000


def make_run(folder: Path) -> None:
    """Real cases, with their shapes, options and ids mixed anew so that they do not compress too well."""
    family, dice = Collectives(shipped_cases()), random.Random(0)
    drawn = [each for op in family.targets for each in islice(stream(family.cases(Space(op, 3, ["float32"])), op), 20)]
    with (folder / writer.RESULTS).open("w") as results:
        for _ in range(RESULTS):
            subject, other = dice.choice(drawn), dice.choice(drawn)
            verdict: Verdict = "wrong" if dice.random() < 0.1 else "pass"
            result = Result(
                case=f"{subject.op}-{dice.getrandbits(48):012x}",
                op=subject.op,
                mode=dice.choice(["eager", "aot_eager", "inductor"]),
                dynamic="static",
                world_size=dice.randint(1, 8),
                dtype=dice.choice(["float32", "int64", "bool"]),
                verdict=verdict,
                seconds=dice.random(),
                finding=subject.op if verdict == "wrong" else None,
                message=f"rank 0: x[{dice.randrange(99)}] is {dice.random()}" * (verdict == "wrong"),
                spec={**subject.spec, "options": other.spec["options"]},
            )
            results.write(result.model_dump_json() + "\n")
    for op in family.targets:
        finding = Finding(
            id=op,
            op=op,
            verdict="wrong",
            modes=["eager"],
            state="new",
            title=op,
            message="",
            repro=f"repro/{op}.py",
        )
        writer.append(folder, writer.FINDINGS, finding)
    run = Run(seed=0, status="complete", environment={"torch": "none", "device": "cpu", "backend": "none"})
    writer.write(folder / "run.json", run.model_dump_json())


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make_run(folder)
        started = time.monotonic()
        subprocess.run([sys.executable, "-m", "harness", "report", name], check=True, stdout=subprocess.DEVNULL)
        seconds, memory = (
            time.monotonic() - started,
            resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024,
        )
        page_file = folder / "report.html"
        size = page_file.stat().st_size / 1e6
        print(f"{RESULTS:,} results: {seconds:.1f} s, {memory:.0f} MB of memory, a page of {size:.1f} MB")
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            started = time.monotonic()
            page.goto(page_file.as_uri())
            page.wait_for_selector("#case-table tbody tr")
            print(f"opened, with its cases listed, in {time.monotonic() - started:.1f} s")


if __name__ == "__main__":
    main()
