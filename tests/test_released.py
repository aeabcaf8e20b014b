"""What earlier releases stored and offered. The samples in released/ are never edited, and its lists hold only the
names that the docs show.

Its run is a sample of the lines of a real one, chosen to span its operations and options.
"""

import argparse
import inspect
import json
import re
import shutil

import harness
from conftest import ROOT, conform
from harness._cli.main import _parser
from harness._cli.matrix import Matrix, jobs
from harness._families.collective.case import Call, Case
from harness._families.collective.family import Collectives
from harness._families.dataflow.family import Dataflow
from harness._families.dtensor.family import DTensors
from harness._families.files import read_all
from harness._families.stored import Own
from harness._families.training import Training, Trainings
from harness._known.entries import load_known
from harness._passes import load_passes
from harness._store.reader import StoredRun
from harness._userfile import read_toml

RELEASED = ROOT / "tests" / "released"


def interface():
    """A line for each flag, make target and variable, public name and parameter."""
    (commands,) = [action for action in _parser()._actions if isinstance(action, argparse._SubParsersAction)]
    for name, parser in commands.choices.items():
        yield from (f"conform {name} {flag}" for action in parser._actions for flag in action.option_strings)
    makefile = (ROOT / "Makefile").read_text()
    yield from (f"make {target}" for target in re.findall(r"^([a-z-]+):", makefile, re.MULTILINE))
    yield from (f"make {variable}=" for variable in re.findall(r"\$\(([A-Z]+)\)", makefile))
    public = {f"{m.__name__}.{name}": getattr(m, name) for m in (harness, harness.fixes) for name in m.__all__}
    public |= {f"harness.Site.{name}": value for name, value in vars(harness.Site).items() if name[0] != "_"}
    for name, value in public.items():
        yield name
        parameters = inspect.signature(value).parameters.values() if inspect.isfunction(value) else ()
        for at, parameter in enumerate(parameters):
            place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else at
            yield f"{name} {place} {parameter.name}"


def reported_whole(sample, tmp_path):
    folder = shutil.copytree(sample, tmp_path / "run")
    stored = StoredRun.open(folder)
    for name, records in (("results", stored.results()), ("findings", stored.findings())):
        lines = (folder / f"{name}.jsonl").read_text().splitlines()
        for line, record in zip(lines, records, strict=True):
            assert json.loads(line).items() <= record.model_dump(mode="json").items()
    assert conform("report", folder).code == 0
    return folder


def test_nothing_has_left_the_interface():
    released = {line for path in RELEASED.glob("interface*.txt") for line in path.read_text().splitlines()}
    assert released <= set(interface())


def test_a_run_opens_whole(tmp_path):
    folder = shutil.copytree(RELEASED / "run", tmp_path / "run")
    stored = StoredRun.open(folder)
    for name, records in (("results", stored.results()), ("skipped", stored.skipped())):
        lines = (folder / f"{name}.jsonl").read_text().splitlines()
        for line, record in zip(lines, records, strict=True):
            assert json.loads(line).items() <= record.model_dump().items()
    assert conform("report", folder).code == 0
    (finding,) = json.loads((folder / "findings.json").read_text())
    assert (folder / finding["repro"]).read_text() == json.loads((folder / "findings.jsonl").read_text())["script"]
    assert len(harness.load(folder)) == sum(stored.run.counts.values())
    assert not stored.warnings


def test_stored_cases_keep_their_options_and_ids(family):
    for result in StoredRun.open(RELEASED / "run").results():
        assert family.subject(family.load(result.spec)).id == result.case


def test_files_that_users_wrote_load():
    family = Collectives(RELEASED / "cases")
    subject = family.subject(Case((Call("dist.broadcast", options={"root": 1}),)))
    assert "dist.broadcast(x, src=1)" in subject.source.text
    (entry,) = load_known(RELEASED / "cases" / "known.toml")
    assert entry.covers_calls(family.subject(entry.witness).traits)
    names = [job.name for job in jobs(read_toml(RELEASED / "matrix.toml", Matrix))]
    assert names == ["cpu-gloo-2.13.0", "cpu-gloo-2.13.0-fix", "cuda-2.16.0", "cuda-nightly"]


def test_an_entry_with_its_cause_loads():
    (entry,) = load_known(RELEASED / "known-by-cause.toml")
    assert (entry.releases, entry.config) == ({"2.8.0": False, "2.13.0": True}, {"torch._functorch.config.cse": False})
    assert entry.related == ["https://github.com/pytorch/pytorch/issues/62283"]


def test_an_unconfirmed_entry_and_a_matrix_that_prunes_load():
    (entry,) = load_known(RELEASED / "known-unconfirmed.toml")
    assert (entry.backends, entry.applies_to("2.13.0"), entry.is_confirmed) == (["nccl on cuda"], True, False)
    assert entry.symptoms == {"result", "storage"}
    assert read_toml(RELEASED / "matrix-keep.toml", Matrix).keep == 7


def test_passes_and_an_entry_for_one_load():
    family = Dataflow(RELEASED / "passes")
    (entry,) = load_known(RELEASED / "passes" / "known.toml")
    assert entry.covers_calls(family.subject(entry.witness).traits)
    assert load_passes(RELEASED / "passes").passes["cse"].by_default


def test_an_entry_without_the_later_keys_still_excuses_its_fault(tmp_path):
    flags = ["--cases", RELEASED / "cases", "--modes", "eager", "--world-sizes", "2"]
    done = conform("run", *flags, "-k", "layout_stepped", out=tmp_path / "run")
    assert (done.code, [finding["state"] for finding in done.findings.values()]) == (0, ["known"])


def test_a_dtensor_file_an_entry_for_a_step_and_a_run_load():
    family = DTensors(RELEASED / "dtensor")
    assert ("dtensor.pick_rows" in family.targets, "dtensor.rand_like" in family.targets) == (True, False)
    (entry,) = load_known(RELEASED / "dtensor" / "known.toml")
    assert entry.covers_calls(family.subject(entry.witness).traits)
    results = list(StoredRun.open(RELEASED / "dtensor" / "run").results())
    assert [family.subject(family.load(each.spec)).id for each in results] == [each.case for each in results] != []


def test_a_training_file_its_run_and_an_entry_for_one_load(tmp_path):
    folder = shutil.copytree(RELEASED / "training" / "run", tmp_path / "run")
    family, (result,) = Trainings(RELEASED / "training"), StoredRun.open(folder).results()
    assert family.subject(Training(**result.spec)).id == result.case
    own = Own(read_all([RELEASED / "training" / "step.py"]))
    assert family.load(result.spec, own).source == result.spec["source"]
    assert conform("report", folder).code == 0
    assert "never reduced" in (folder / "report.html").read_text()
    assert load_known(RELEASED / "training" / "known.toml")[0].where == ["embed.weight"]
    (finding,) = harness.check(RELEASED / "training" / "step.py", modes=["eager"], out=tmp_path / "now")
    assert {"id", "title", "verdict", "modes", "world_size", "message", "whose", "repro", "report"} < {*vars(finding)}
    assert finding.where == ["0.weight"]


def test_a_run_with_triggers_and_the_call_that_failed_opens_whole(tmp_path):
    folder = reported_whole(RELEASED / "passes" / "run", tmp_path)
    assert "With the avg reduction." in (folder / "report.html").read_text()
    assert list(harness.load(folder)["failed_op"]) == ["dist.all_reduce", ""]


def test_a_backlog_its_entry_and_a_row_with_a_baseline_open_whole(tmp_path):
    folder = reported_whole(RELEASED / "baseline" / "run", tmp_path)
    (finding,) = json.loads((folder / "findings.json").read_text())
    (entry,) = load_known(RELEASED / "baseline" / "known.toml")
    assert (finding["state"], finding["id"], entry.releases) == ("old", entry.id, {"2.9.0": True})
    (job,) = jobs(read_toml(RELEASED / "baseline" / "matrix.toml", Matrix))
    assert (job.name, job.python, job.flags[-1]) == ("cpu-mine", "../pytorch/.venv/bin/python", "--baseline=2.16.0")
