"""Measures `conform check` on the Llama: mistakes caught, false alarms, and time against a bare torchrun."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path

from planted_plans import MISTAKES, write

from harness._families.files import read
from harness._families.training import Training, Trainings
from harness._settings import STEPS, shipped_cases, shipped_plans
from harness._store import writer
from harness._store.reader import StoredRun
from harness._store.records import Finding, Result, Run

DTYPES = ("float32", "bfloat16", "float16")


def conform(*arguments: object, out: Path) -> StoredRun:
    command = [sys.executable, "-m", "harness", *map(str, arguments), f"--out={out}"]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=False)
    return StoredRun.open(out)


def world_size(name: str) -> int:
    return 4 if name.endswith("_2d") else 2


def mistakes(folder: Path, arguments: argparse.Namespace) -> Iterator[str]:
    files = write(folder / "plans", list(MISTAKES))
    for dtype in arguments.dtypes:
        found: dict[str, Finding] = {}
        for size in (2, 4):
            own = [file for file in files if world_size(file.stem) == size]
            flags = ["--modes=eager", f"--dtype={dtype}", f"--world-sizes={size}", "--strict", "--budget=10m"]
            run = conform("check", *own, *flags, out=folder / f"{dtype}-{size}")
            found |= {finding.op: finding for finding in run.findings() if finding.verdict == "wrong"}
        placed = 0
        for name, mistake in MISTAKES.items():
            finding = found.get(name)
            first = finding.where[0] if finding and finding.where else ""
            placed += (right := fnmatchcase(first, mistake.place))
            if not (finding and right and any(mistake.shape in line for line in finding.account)):
                yield f"  {name}: " + (f"{first}; {finding.account[:2]}" if finding else "not caught")
        yield f"{dtype}: {len(found)} of {len(MISTAKES)} caught, {placed} with the right place first"


def alarms(folder: Path, arguments: argparse.Namespace) -> Iterator[str]:
    """As the cases of one stored run, so that the workers start once."""
    family, stored = Trainings(shipped_cases()), folder / "cases"
    stored.mkdir()
    run = Run(seed=0, status="complete", environment={"torch": "", "device": "cpu", "backend": "gloo"})
    writer.write(stored / "run.json", run.model_dump_json())
    plans = sorted(shipped_plans().glob("plan_*.py"))
    for path, dtype, seed, mode in product(plans, arguments.dtypes, range(arguments.seeds), arguments.modes):
        each = family.subject(Training(str(path), read(path), world_size(path.stem), STEPS, dtype, seed))
        facts = {
            "case": each.id,
            "op": each.op,
            "family": each.family,
            "spec": each.spec,
            "world_size": each.world_size,
        }
        result = {**facts, "mode": mode, "dynamic": "", "dtype": dtype, "verdict": "pass", "seconds": 0}
        writer.append(stored, writer.RESULTS, Result.model_validate(result))
    done = conform("run", f"--cases-from={stored}", f"--modes={','.join(arguments.modes)}", out=folder / "run")
    for dtype in arguments.dtypes:
        own = [result for result in done.results() if result.dtype == dtype]
        failed = [result for result in own if result.verdict != "pass"]
        yield from (f"  {each.op}, {each.mode}, seed {each.spec['seed']}: {each.message}" for each in failed)
        shares = [max(e.error / e.allowance for e in result.errors if e.allowance) for result in own if result.errors]
        yield (
            f"{dtype}: {len(failed)} alarms in {len(own)} checks; "
            f"the worst error of a check takes {statistics.median(shares):.0%} of its allowance at the median"
        )


def speed(folder: Path, arguments: argparse.Namespace) -> Iterator[str]:
    """Whole commands, in turn, by the median of five."""
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    wrong = write(folder / "plans", ["one_gradient_not_reduced", "forward_not_reduced", "fsdp_averaged_again"])
    for file in (folder / "plans" / "plan_fsdp.py", *wrong):
        bare, checked = [], []
        for at in range(5):
            launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
            launch += [
                "--rdzv-backend=c10d",
                "--rdzv-conf=store_type=file",
                f"--rdzv-endpoint={folder / file.stem}{at}",
            ]
            started = time.monotonic()
            script = Path(__file__).with_name("bare_training.py")
            done = subprocess.run([*launch, str(script), str(file)], env=variables, capture_output=True, text=True)
            assert done.stdout.count("trained") == 2, done.stderr  # its exit code is no guide: Gloo may abort at exit
            bare.append(time.monotonic() - started)
            started = time.monotonic()
            conform("check", file, "--modes=eager", out=folder / f"run-{file.stem}-{at}")
            checked.append(time.monotonic() - started)
        ours, floor = statistics.median(checked), statistics.median(bare)
        yield f"{file.stem}: {ours:.1f} s against {floor:.1f} s, {ours / floor:.2f} times"


def main() -> None:
    parts = {part.__name__: part for part in (mistakes, alarms, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    parser.add_argument("--modes", nargs="+", default=["eager"], help="for alarms")
    parser.add_argument("--seeds", type=int, default=20, help="for alarms")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for line in parts[arguments.part](Path(folder), arguments):
            print(line, flush=True)


if __name__ == "__main__":
    main()
