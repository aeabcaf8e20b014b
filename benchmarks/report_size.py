"""Builds the report of a made-up run of 200,000 results, and opens it in Chromium."""

import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from harness._catalog import load_catalog, shipped_cases
from harness._draw.strategy import Space, draw_programs
from harness._modes import Verdict
from harness._store import writer
from harness._store.records import Finding, Result, Run

RESULTS = 200_000


def make_run(folder: Path) -> None:
    """Real cases, with their shapes, options and ids mixed anew so that they do not compress too well."""
    catalog, dice = load_catalog(shipped_cases()), random.Random(0)
    drawn = [p for op in catalog for p in draw_programs(Space(catalog, op, 3, ["float32"], [], lambda _: True), 20, op)]
    with (folder / writer.RESULTS).open("w") as results:
        for _ in range(RESULTS):
            program, other = dice.choice(drawn), dice.choice(drawn)
            verdict: Verdict = "wrong" if dice.random() < 0.1 else "pass"
            result = Result(
                case=f"{program.op}-{dice.getrandbits(48):012x}",
                op=program.op,
                mode=dice.choice(["eager", "aot_eager", "inductor"]),
                dynamic="static",
                world_size=dice.randint(1, 8),
                dtype=dice.choice(["float32", "int64", "bool"]),
                verdict=verdict,
                seconds=dice.random(),
                finding=program.op if verdict == "wrong" else None,
                message=f"rank 0: x[{dice.randrange(99)}] is {dice.random()}" * (verdict == "wrong"),
                spec={**program.spec, "options": other.spec["options"]},
            )
            results.write(result.model_dump_json() + "\n")
    for op in catalog:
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
