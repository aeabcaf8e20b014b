"""Plays the workflows' own steps on this machine. Folder copies stand in for the cache and the artifacts, and a
server on loopback for GitHub's API."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import metadata
from pathlib import Path
from urllib.parse import parse_qs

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
FAILS_WITH_TWO_RANKS = """import os
if "RANK" in os.environ:
    import torch.distributed as dist
    barrier = dist.barrier
    dist.barrier = lambda *a, **k: 1 / 0 if dist.get_world_size() == 2 else barrier(*a, **k)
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


@contextmanager
def api(root, failing):
    """Lists the artifacts of the runs in `root`, with those of a fork, of a branch and that have expired."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, _, query = self.path.partition("?")
            signed = self.headers["Authorization"] == "Bearer token"
            if failing or signed == path.startswith("/storage/"):  # which must not get the token
                return self.send_error(500)
            if path.startswith("/zip/"):
                self.send_response(302)
                self.send_header("Location", path.replace("/zip/", "/storage/", 1))
                return self.end_headers()
            if path.startswith("/storage/"):
                body = Path(
                    shutil.make_archive(root / "download", "zip", root / path.removeprefix("/storage/"))
                ).read_bytes()
            else:
                assert path == "/repos/owner/name/actions/artifacts"
                body = json.dumps({"artifacts": list(listed(parse_qs(query)["name"][0]))}).encode()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)

    def listed(name):
        for folder in root.glob(f"run-*/artifacts/{name}"):
            run = {"repository_id": 1, "head_repository_id": 1, "head_branch": "main"}
            own = {"created_at": folder.parts[-3], "expired": False, "workflow_run": run}
            yield own | {"archive_download_url": f"{address}/zip/{folder.relative_to(root)}"}
            decoy = own | {"created_at": "run-9", "archive_download_url": f"{address}/never"}
            yield decoy | {"expired": True}
            yield from (
                decoy | {"workflow_run": run | each} for each in ({"head_repository_id": 2}, {"head_branch": "x"})
            )

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield address
        finally:
            server.shutdown()


class Night:
    """One run of a workflow. Each job has a fresh checkout, as on a hosted runner."""

    def __init__(self, workflows, root, number, cuda="", matrix=MATRIX):
        self.root, self.matrix = root, matrix
        self.workflows, self.folder, self.caches = workflows, root / f"run-{number}", root / "caches"
        self.artifacts = self.folder / "artifacts"
        self.context = {"always()": True, "github.run_id": number, "github.run_attempt": 1, "github.token": "token"}
        self.context |= {"vars.CONFORM_CUDA": cuda, "vars.CONFORM_TPU": "", "runner.environment": "github-hosted"}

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
                    with api(self.root, failing=death == "api") as address:
                        variables = expand(step.get("env", {}), context) | {"GITHUB_API_URL": address}
                        outcomes.append(self.shell(step["run"], variables, work, death) or "continue-on-error" in step)
                else:
                    self.action(step["uses"].partition("@")[0], expand(step.get("with", {}), context), work, death)
                    outcomes.append(True)
            context[f"steps.{step.get('id')}.outcome"] = "ran" if runs else "skipped"
        return all(outcomes), (work / "summary").read_text()

    def shell(self, text, variables, work, death):
        env = {k: v for k, v in os.environ.items() if not k.startswith("MAKE") and k not in ("MATRIX", "DEVICE")}
        env |= {"GITHUB_STEP_SUMMARY": str(work / "summary"), "CONFORM_TORCH_INDEX": "", "BOOTSTRAP": "false"}
        env |= {"GITHUB_REPOSITORY": "owner/name", "GITHUB_REF_NAME": "main", "RUNNER_TEMP": str(work / "temporary")}
        env |= {"PATH": f"{Path(sys.executable).parent}:{env['PATH']}", "no_proxy": "127.0.0.1"}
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
            shutil.copytree(ROOT / ".github", work / ".github")
            (work / "nightly.toml").write_text(self.matrix)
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
            if path.is_file():
                (self.artifacts / given["name"]).mkdir(parents=True)
                shutil.copy(path, self.artifacts / given["name"])
            elif path.exists():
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


@pytest.mark.parametrize("death", ["cancelled", "set-up", "api"])
def test_a_job_that_dies_early_does_not_publish_yesterday(death, tonight):
    passed, summary = tonight.rows(FRAIL, death)
    assert (passed, summary.split(":")[0]) == (False, "## Broken")
    assert not tonight.artifacts.exists()
    passed, summary = tonight.index()  # the other jobs lost their runners, and ran no step at all
    assert (passed, outcomes(summary)) == (False, dict.fromkeys([STEADY, FRAIL, "cpu-nightly"], "Broken"))


def test_a_lost_cache_loses_neither_a_finding_nor_the_trend(workflows, tmp_path):
    """The build fails only with two ranks, which only the first night searches."""
    (tmp_path / "sitecustomize.py").write_text(FAILS_WITH_TWO_RANKS)
    (build := tmp_path / "python").write_text(f'#!/bin/sh\nPYTHONPATH={tmp_path} exec {sys.executable} "$@"\n')
    build.chmod(0o755)

    def play(number, ranks):
        row = f'[[row]]\npython = "{build}"\nselect = "dist.barrier"\nworld_sizes = [{ranks}]\n'
        night = Night(workflows, tmp_path, number, matrix=f'profile = "quick"\nbudget = "20s"\n{row}')
        shutil.rmtree(night.caches, ignore_errors=True)
        passed, (index_passed, summary) = night.rows("cpu-own")[0], night.index()
        points = (night.artifacts / "nightly/index/index.html").read_text().count(" new</title>")
        return passed, index_passed, "History is missing for cpu-own" in summary, points

    assert play(1, ranks=2) == (False, False, True, 0)
    assert play(2, ranks=3) == (False, False, False, 2)
    for folder in tmp_path.glob("run-*/artifacts/rows-*"):
        shutil.rmtree(folder)
    assert play(3, ranks=3) == (True, True, True, 3)


def test_every_action_is_pinned_to_a_commit(workflows):
    used = [
        step["uses"]
        for jobs in workflows.values()
        for job in jobs.values()
        for step in job.get("steps", ())
        if "uses" in step
    ]
    assert used
    assert all(re.fullmatch(r"actions/[\w/-]+@[0-9a-f]{40}", each) for each in used)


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
