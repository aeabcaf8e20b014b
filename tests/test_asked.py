"""A run that judged nothing of something that it was asked is not green."""

from types import SimpleNamespace

import pytest

from conftest import conform, dtensor_case, stored_run
from harness._cli.main import main
from harness._families.base import Target
from harness._report.build import build_report
from harness._search.shares import Item
from harness._session.asked import asked_of
from harness._session.tasks import Task
from harness._settings import Options
from harness._store import writer
from harness._store.reader import StoredRun
from harness._store.records import Asked, Finding, Note, Result, Run

MODES = ["eager", "aot_eager", "inductor", "inductor_reorder"]
ASKED = [
    Asked(key="mode", name="inductor", among=["inductor"]),
    Asked(key="family", name="dataflow", among=["dataflow"]),
    Asked(key="op", name="flow", among=["dataflow"]),
]
ALL = ["the mode inductor", "the family dataflow", "flow"]


def run_of(folder, *changes, **settings):
    writer.create_folder(str(folder))
    plain = {"case": "dataflow-1", "op": "dataflow", "family": "dataflow", "mode": "inductor", "verdict": "pass"}
    for change in changes:
        result = Result(**plain | change, dynamic="", world_size=2, dtype="", seconds=0, spec={})
        writer.append(folder, writer.RESULTS, result)
    known = {"id": "k", "op": "dataflow", "verdict": "wrong", "state": "known", "repro": "repro/k.py"}
    writer.append(folder, writer.FINDINGS, Finding(**known, modes=[], title="", message=""))
    for each in ASKED:
        writer.append(folder, writer.NOTES, Note(kind="asked", data=each))
    environment = {"torch": "2.13.0", "device": "cpu", "backend": "gloo"}
    build_report(
        stored := StoredRun(folder, Run(seed=0, status="complete", environment=environment, settings=settings))
    )
    return stored


KNOWN = {"verdict": "wrong", "finding": "k"}


@pytest.mark.parametrize(
    ("results", "untested"),
    [
        ([{}], []),
        ([KNOWN], []),
        ([{"mode": "eager"}], ALL[:1]),
        ([{"case": "dist.barrier-1", "family": "collective"}], ALL[1:]),
        ([{"verdict": "unsupported"}], ALL),
        ([KNOWN | {"asked": False}], ALL),
        ([], ALL),
    ],
)
def test_what_has_no_judged_case_is_named_in_the_headline(results, untested, tmp_path):
    stored = run_of(tmp_path / "run", *results)
    assert (stored.run.untested, stored.run.exit_code) == (untested, 2 if untested else 0)
    headline = (stored.folder / "summary.md").read_text().splitlines()[0]
    assert all(name in headline for name in untested)


@pytest.mark.parametrize(("result", "code"), [({}, 0), (KNOWN, 2)])
def test_a_pass_that_fired_only_in_known_failures_is_not_tested(result, code, tmp_path):
    assert run_of(tmp_path / "run", {}, result | {"fired": ["cse"]}, passes=["cse"]).run.exit_code == code


@pytest.mark.parametrize(("second", "code"), [("inductor", 0), ("eager", 2)])
def test_shards_are_held_to_it_together(second, code, tmp_path):
    shards = [run_of(tmp_path / str(i), {"mode": mode}, shard=[i, 2]) for i, mode in enumerate(["eager", second], 1)]
    assert [each.run.exit_code for each in shards] == [0, 0]
    main(["report", *(str(each.folder) for each in shards), "--out", str(tmp_path / "all")])
    assert StoredRun.open(tmp_path / "all").run.exit_code == code


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, [*MODES[:3], "dtensor"]),  # a case on DTensors never runs in inductor_reorder
        ({"modes": MODES, "families": ["dtensor", "dataflow"]}, [*MODES, "dtensor", "dataflow"]),
        (
            {"modes": ["eager"], "keyword": "(mm or tanh) and not (bmm or not add)"},
            ["eager", "dtensor", "mm", "tanh", "add"],
        ),
        ({"modes": ["eager"], "keyword": "an-entry"}, ["eager", "dtensor"]),
    ],
)
def test_what_counts_as_asked(options, names):
    item = Item("dtensor", Target("dtensor.addmm", pooled=True), 2, ("dtensor.addmm",))
    tasks = [Task("dtensor.addmm", "world2", item), Task("dtensor.sum", "an-entry", print, asked=False)]
    plan = SimpleNamespace(options=Options(**options), modes=options.get("modes", MODES), device="cpu", backend="gloo")
    assert [each.name for each in asked_of(plan, tasks)] == names


@pytest.mark.slow
@pytest.mark.parametrize(("modes", "untested"), [([], []), (["--modes=eager,aot_eager"], ["the mode aot_eager"])])
def test_a_short_budget_still_tries_each_default_mode(modes, untested, tmp_path):
    flags = ["--families=dtensor", "--world-sizes=2", "-k", "dtensor.asinh", "--budget=0.001", "--seed=1", *modes]
    done = conform("run", *flags, out=tmp_path / "run")
    assert (done.code, done.run["untested"]) == (2 if untested else 0, untested), done.out + done.err


def test_a_mode_that_is_added_to_stored_cases_is_not_tested(dtensors, tmp_path):
    source = stored_run(tmp_path / "cases", [(dtensors.subject(dtensor_case("x0.clone()", (2,), "S0")), "eager")])
    done = conform("run", "--cases-from", source, "--modes=eager,aot_eager", out=tmp_path / "run")
    assert (done.code, "but nothing was judged of the mode aot_eager." in done.out) == (2, True)
