"""Plays the workflows' own steps on this machine. Folder copies stand in for the cache and the artifacts."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import psutil
import pytest
import yaml

from conftest import ROOT

pytestmark = pytest.mark.slow

OWN = metadata.version("torch").partition("+")[0]
STEADY, FRAIL = f"cpu-{OWN}", f"cpu-gloo-{OWN}"
SMALL = 'select = "dist.barrier"\nworld_sizes = [2]\n'
MATRIX = f"""profile = "quick"
budget = "20s"
keep = 2
[[row]]
torch = ["{OWN}", "nightly"]
{SMALL}
[[row]]
backend = "gloo"
torch = "{OWN}"
{SMALL}
[[row]]
device = "cuda"
torch = "{OWN}"
"""


@pytest.fixture(scope="module")
def workflows():
    return {path.stem: yaml.safe_load(path.read_bytes())["jobs"] for path in ROOT.glob(".github/workflows/*.yml")}


def evaluate(expression, context):
    """The few forms that the workflows use. Any other is a KeyError."""
    if "&&" in expression:
        return all(evaluate(part, context) for part in expression.split("&&"))
    if compared := re.fullmatch(r"(.+) ([=!])= '(.*)'", expression.strip()):
        return (evaluate(compared[1], context) == compared[3]) == (compared[2] == "=")
    return context[expression.strip()]


def expand(values, context):
    def text(match):
        value = evaluate(match[1], context)
        return json.dumps(value) if isinstance(value, bool) else str(value)

    return {key: re.sub(r"\$\{\{(.+?)\}\}", text, str(value)) for key, value in values.items()}


class Night:
    """One run of a workflow. Each job has a fresh checkout, as on a hosted runner."""

    def __init__(self, workflows, root, number, cuda=""):
        self.workflows, self.folder, self.caches = workflows, root / f"run-{number}", root / "caches"
        self.artifacts = self.folder / "artifacts"
        self.context = {"always()": True, "github.run_id": number, "github.run_attempt": 1}
        self.context |= {"vars.CONFORM_CUDA": cuda, "vars.CONFORM_TPU": ""}

    def rows(self, row, death=""):
        caller = self.workflows["nightly"]["cuda" if row == "cuda" else "hosted"]
        inputs = expand(caller["with"], {"matrix.row": row})
        job = self.workflows[Path(caller["uses"]).stem]["run"]
        return self.job(row, job["steps"], death, {f"inputs.{key}": value for key, value in inputs.items()})

    def index(self, death=""):
        return self.job("index", self.workflows["nightly"]["index"]["steps"], death, {})

    def job(self, name, steps, death, inputs):
        """The outcome of each step that ran, and the job's summary."""
        work, context, outcomes = self.folder / name, self.context | inputs, []
        work.mkdir(parents=True)
        (work / "summary").touch()
        for step in steps:
            healthy = all(outcomes) and not (death == "cancelled" and len(outcomes) >= 3)
            if runs := evaluate(step["if"], context) if "if" in step else healthy:
                if "run" in step:
                    outcomes.append(self.shell(step["run"], expand(step.get("env", {}), context), work, death))
                else:
                    self.action(step["uses"].partition("@")[0], expand(step.get("with", {}), context), work, death)
                    outcomes.append(True)
            context[f"steps.{step.get('id')}.outcome"] = "ran" if runs else "skipped"
        return all(outcomes), (work / "summary").read_text()

    def shell(self, text, variables, work, death):
        env = {k: v for k, v in os.environ.items() if not k.startswith("MAKE") and k not in ("MATRIX", "DEVICE")}
        env |= {"GITHUB_STEP_SUMMARY": str(work / "summary"), "CONFORM_TORCH_INDEX": "", "BOOTSTRAP": "false"}
        process = psutil.Popen(["bash", "-e", "-c", text], cwd=work, env=env | variables)
        earlier = set(work.glob("reports/nightly/2*/*/run.json"))
        while death == "killed" and process.poll() is None:
            if set(work.glob("reports/nightly/2*/*/run.json")) - earlier:
                for each in [process, *process.children(recursive=True)]:
                    subprocess.run(["kill", "-KILL", str(each.pid)], capture_output=True)  # it may be gone already
            time.sleep(0.05)
        return process.wait() == 0

    def action(self, name, given, work, death):
        path = work / given.get("path", "")
        if name == "actions/checkout":
            for file in ("Makefile", "pyproject.toml"):
                shutil.copy(ROOT / file, work)
            (work / "nightly.toml").write_text(MATRIX)
        elif name == "actions/setup-python":
            if death != "set-up":  # with no .venv, make sets one up, and BOOTSTRAP fails it
                (work / ".venv/bin").mkdir(parents=True)
                (work / ".venv/bin/conform").symlink_to(Path(sys.executable).with_name("conform"))
                (work / ".venv/ready").touch()
        elif name == "actions/cache/restore":
            if saved := sorted(self.caches.glob(f"{given['restore-keys']}*")):
                shutil.copytree(saved[-1], path, symlinks=True)
        elif name == "actions/download-artifact":
            for artifact in self.artifacts.glob(given["pattern"]):
                shutil.copytree(artifact, path / artifact.name)
        elif name == "actions/cache/save":
            if path.exists():
                shutil.copytree(path, self.caches / given["key"], symlinks=True)
        else:
            assert name == "actions/upload-artifact"
            if path.exists():
                shutil.copytree(path, self.artifacts / given["name"])


def outcomes(summary):
    cells = [line.replace("\\", "").split(" | ") for line in summary.splitlines() if line.startswith("| c")]
    return {name.removeprefix("| "): re.match(r"Broken|Not run|No new findings", text)[0] for name, text, _ in cells}


@pytest.fixture(scope="module")
def good_night(workflows, tmp_path_factory):
    night = Night(workflows, tmp_path_factory.mktemp("github"), 1)
    night.jobs = {row: night.rows(row) for row in (STEADY, FRAIL, "cpu-nightly")}
    return night


@pytest.fixture
def tonight(good_night, workflows, tmp_path):
    shutil.copytree(good_night.caches, tmp_path / "caches", symlinks=True)
    return Night(workflows, tmp_path, 2)


def test_a_good_night(good_night):
    assert [good_night.jobs[row][0] for row in (STEADY, FRAIL)] == [True, True]
    passed, summary = good_night.index()
    assert passed
    assert outcomes(summary) == {STEADY: "No new findings", FRAIL: "No new findings", "cpu-nightly": "Not run"}
    assert "TORCH" in summary
    index = good_night.artifacts / "nightly/index/index.html"
    links = re.findall(r'<a [^>]*href="([^"#]+)', index.read_text())
    assert links
    assert all((index.parent / link).exists() for link in links)


def test_a_job_killed_in_a_row_fails_an_otherwise_good_night(tonight):
    assert tonight.rows(STEADY)[0]
    tonight.rows("cpu-nightly")
    passed, summary = tonight.rows(FRAIL, "killed")
    assert (passed, outcomes(summary)) == (False, {FRAIL: "Broken"})
    passed, summary = tonight.index()
    assert not passed
    assert outcomes(summary) == {STEADY: "No new findings", FRAIL: "Broken", "cpu-nightly": "Not run"}
    assert "diff.html" in (tonight.artifacts / "nightly/index/index.html").read_text()
    assert len(list(tonight.caches.glob(f"nights-{FRAIL}-2-1/2*/{FRAIL}/run.json"))) == 2


@pytest.mark.parametrize("death", ["cancelled", "set-up"])
def test_a_job_that_dies_early_does_not_publish_yesterday(death, tonight):
    passed, summary = tonight.rows(FRAIL, death)
    assert (passed, summary.split(":")[0]) == (False, "## Broken")
    assert not tonight.artifacts.exists()
    passed, summary = tonight.index()  # the other jobs lost their runners, and ran no step at all
    assert (passed, outcomes(summary)) == (False, dict.fromkeys([STEADY, FRAIL, "cpu-nightly"], "Broken"))


def test_the_cuda_rows_are_due_once_they_are_switched_on(workflows, tmp_path):
    assert outcomes(Night(workflows, tmp_path, 1, cuda="true").index()[1])[f"cuda-{OWN}"] == "Broken"


def test_an_index_job_that_dies_says_so(workflows, tmp_path):
    passed, summary = Night(workflows, tmp_path, 1).index("set-up")
    assert (passed, summary.split(":")[0]) == (False, "## Broken")


def test_a_pull_request_publishes_its_run(workflows, tmp_path):
    night, steps = Night(workflows, tmp_path, 1), workflows["pull-request"]["check"]["steps"]
    steps = [step for step in steps if step.get("run") not in ("make lint", "make test")]
    (run,) = [step for step in steps if step.get("run", "").startswith("make conform")]
    steps[steps.index(run)] = {
        "run": run["run"].replace('ARGS="', 'ARGS="-k dist.barrier --world-sizes 2 --modes eager ')
    }
    passed, summary = night.job("check", steps, "", {})
    assert (passed, summary) == (True, (night.artifacts / "report/summary.md").read_text())
