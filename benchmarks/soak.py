"""A long run whose processes are killed and stopped at random. It must lose no result and make no false finding.

A finding is false if its case passes when replayed in peace. It also watches memory, open files and threads.
"""

import argparse
import contextlib
import random
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median

import psutil

from harness._cli.options import duration
from harness._store import writer
from harness._store.reader import StoredRun

CONFORM = [sys.executable, "-m", "harness"]
ROLES = ("driver", "torchrun", "supervisor", "worker")
# What is done, how often, and to which role.
BLOWS = [
    *[("worker", signal.SIGKILL)] * 12,
    *[("worker", signal.SIGABRT)] * 4,
    *[("worker", signal.SIGSTOP)] * 3,
    ("supervisor", signal.SIGKILL),
    ("torchrun", signal.SIGKILL),
]
MEMORY_LIMIT = 1 << 30
Samples = dict[tuple[str, str], list[int]]


def family(driver: int) -> dict[str, list[psutil.Process]]:
    generation, found = [psutil.Process(driver)], {}
    for role in ROLES:
        found[role] = generation
        generation = [child for process in generation for child in process.children()]
    return found


def torment(driver: subprocess.Popen[bytes], journal: Path) -> tuple[Counter[str], Samples, bytes]:
    """The blows dealt, the samples taken, and the journal as it last stood."""
    dice, blows, written = random.Random(0), Counter[str](), b""
    samples: Samples = defaultdict(list)
    next_blow = time.monotonic() + 30
    while driver.poll() is None:
        time.sleep(1)
        with contextlib.suppress(psutil.Error, FileNotFoundError):
            members = family(driver.pid)
            for role in ("driver", "worker"):
                for process in members[role]:
                    samples[role, "bytes"].append(process.memory_info().rss)
                    samples[role, "open files"].append(process.num_fds())
                    samples[role, "threads"].append(process.num_threads())
            if time.monotonic() > next_blow and members["worker"]:
                written = journal.read_bytes()
                role, number = dice.choice(BLOWS)
                dice.choice(members[role]).send_signal(number)
                blows[f"{number.name} to a {role}"] += 1
                next_blow = time.monotonic() + dice.uniform(5, 25)
    return blows, samples, written


def resource_problems(samples: Samples) -> list[str]:
    problems = []
    for (role, what), values in samples.items():
        third = len(values) // 3
        early, late = median(values[:third]), median(values[-third:])
        scale, unit = (1 << 20, "MB") if what == "bytes" else (1, what)
        print(f"{role} {unit}: {early / scale:.0f} early, {late / scale:.0f} late, {max(values) / scale:.0f} at most")
        if max(values) > MEMORY_LIMIT if what == "bytes" else late > 1.5 * early + 8:
            problems.append(f"the {role}'s {unit} grew too far")
    return problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=duration, default=1800.0)
    budget = parser.parse_args().budget
    folder = writer.create_folder(None, "soak-") / "run"
    flags = ["--profile=nightly", f"--budget={budget}", "--world-sizes=2,3", f"--out={folder}"]
    driver = subprocess.Popen([*CONFORM, "run", *flags], stdout=subprocess.DEVNULL)
    blows, samples, written = torment(driver, folder / writer.RESULTS)
    stored = StoredRun.open(folder)
    run, count = stored.run, sum(1 for _ in stored.results())
    print(f"{count:,} results in {run.seconds:.0f} s, with {', '.join(f'{n} x {what}' for what, n in blows.items())}")
    print(f"{run.counts.get('unknown', 0)} of them unknown")
    problems = [*run.problems, *stored.warnings, *resource_problems(samples)]
    checks = {
        "the run did not complete": run.status == "complete",
        # On a busy machine a slow compile can be hit on every attempt, and then unknown is the true verdict.
        "a verdict is unknown for another reason than the blows": all(
            result.message.startswith("no stable outcome") for result in stored.results() if result.verdict == "unknown"
        ),
        "results were lost": (folder / writer.RESULTS).read_bytes().startswith(written)
        and count == sum(run.counts.values()),
        "the budget was missed by over 10%": abs(run.seconds - budget) <= budget / 10,
        "nothing was killed": bool(blows),
    }
    problems += [problem for problem, holds in checks.items() if not holds]
    for finding in (finding for finding in stored.findings() if finding.state == "new"):
        replay = [*CONFORM, "replay", str(folder), finding.id, f"--out={folder.with_name(finding.id)}"]
        if subprocess.run(replay, stdout=subprocess.DEVNULL).returncode == 1:
            print(f"A new finding that is real: {finding.id}")
        else:
            problems.append(f"a false finding: {finding.id}")
    print(*problems or ["The soak passed."], f"Run: {folder}", sep="\n")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
