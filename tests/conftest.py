import json
import os
import subprocess
import sys
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from harness._families.collective.family import Collectives
from harness._families.dataflow.family import Dataflow
from harness._families.dtensor import case as dtensor
from harness._families.dtensor.family import DTensors
from harness._families.registry import FAMILIES
from harness._families.subject import Subject, identify
from harness._known.entries import load_known
from harness._session import lifecycle
from harness._session.engine import Engine
from harness._session.plan import make_plan
from harness._settings import Options, shipped_cases
from harness._store import writer
from harness._store.records import Result, Run

ROOT = Path(__file__).resolve().parent.parent
PLANTED = ROOT / "tests" / "planted"
UNDER_TEST = os.environ.get("CONFORM_PYTHON") or sys.executable
XLA_PYTHON = os.environ.get("CONFORM_XLA_PYTHON")
WITHOUT_LIMITS = """
from dataclasses import replace
from harness import _settings
_settings.PROFILES["quick"], _settings.DOCTOR_LIMIT = replace(_settings.PROFILES["quick"], limit=None), None
import harness.__main__
"""

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@dataclass
class Finished:
    code: int
    out: str
    err: str
    folder: Path

    @property
    def run(self):
        return json.loads((self.folder / "run.json").read_text())

    @property
    def findings(self):
        return {f["id"]: f for f in json.loads((self.folder / "findings.json").read_text())}

    @property
    def new(self):
        return {name: f for name, f in self.findings.items() if f["state"] == "new"}

    @property
    def results(self):
        return [json.loads(line) for line in (self.folder / "results.jsonl").read_text().splitlines()]


def command(*arguments):
    return [sys.executable, "-m", "harness", *map(str, arguments)]


def conform(*arguments, out=None, env=None, cwd=ROOT, unhurried=False):
    """A long run must be `unhurried`: a slow machine would else reach its time limit, and leave cases out."""
    if arguments[0] == "check" and not any(str(each).startswith("--budget") for each in arguments):
        arguments = ("check", "--budget=10m", *arguments[1:])  # else a slow machine cuts triage short, after 60 s
    full = command(*arguments, *(["--out", out] if out else []))
    full[1:3] = ["-c", WITHOUT_LIMITS] if unhurried else full[1:3]
    env = {**os.environ, **(env or {})}
    done = subprocess.run(full, capture_output=True, text=True, env=env, cwd=cwd, timeout=3000 if unhurried else 900)
    return Finished(done.returncode, done.stdout, done.stderr, out)


@contextmanager
def engine_for(folder, **options):
    """For tests that share workers, and give them cases of their own."""
    plan = lifecycle.begin(make_plan(Options(out=str(folder / "run"), world_sizes=[2], **options)))
    families = {name: family(shipped_cases()) for name, family in FAMILIES.items()}
    with closing(Engine(plan, families, load_known(Path(plan.known)), 0, print)) as engine:
        yield engine


def case_id(case):
    return identify(case.calls[-1].op, case.to_json())


def dtensor_case(code, shape, placements, *, op="clone", mesh=(2,), dtype="float32", to=(), incoming=()):
    """Of one call on one operand."""
    operand = dtensor.Operand(shape, "0.75 -1.5 2.625 0.3 -0.4", tuple(placements.split()), dtype, bool(incoming))
    return dtensor.Case(mesh, (operand,), (dtensor.Call(f"dtensor.{op}", code, to),), incoming)


def stored_run(folder, cases, device="cpu"):
    """A run folder that holds these (case or subject, mode) pairs, for --cases-from."""
    folder.mkdir()
    run = Run(seed=0, status="complete", environment={"torch": "2", "device": device, "backend": ""})
    (folder / "run.json").write_text(run.model_dump_json())
    for case, mode in cases:
        if isinstance(case, Subject):
            facts = {"case": case.id, "op": case.op, "family": case.family, "spec": case.spec}
        else:
            facts = {"case": case_id(case), "op": case.calls[-1].op, "spec": case.to_json()}
        result = Result(**facts, world_size=case.world_size, mode=mode, dynamic="", dtype="", verdict="pass", seconds=0)
        writer.append(folder, writer.RESULTS, result)
    return folder


def run_script(path, python=sys.executable, env=None):
    """Runs a repro where importing this package fails."""
    (path.parent / "harness.py").write_text("raise ImportError('a repro must stand alone')")
    return subprocess.run([python, path], capture_output=True, text=True, cwd=path.parent, env=env, timeout=400)


def torchrun(script, *arguments, cwd=None, python=sys.executable):
    launch = [python, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", str(script), *map(str, arguments)]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(launch, capture_output=True, text=True, env=env, cwd=cwd, timeout=600)


@pytest.fixture(scope="session")
def family():
    return Collectives(shipped_cases())


@pytest.fixture(scope="session")
def dataflow():
    return Dataflow(shipped_cases())


@pytest.fixture(scope="session")
def dtensors():
    return DTensors(shipped_cases())


@pytest.fixture(scope="session")
def stacked_run(tmp_path_factory):
    """The founding bug, found by search alone."""
    flags = [
        "--strict",
        "-k",
        "dist.all_gather_into_tensor",
        "--modes",
        "eager,aot_eager",
        "--world-sizes",
        "3",
    ]
    return conform("run", *flags, out=tmp_path_factory.mktemp("stacked") / "run")
