"""A family that the harness has never heard of is run, shrunk and reported."""

import subprocess
import sys

import pytest

from conftest import PLANTED, ROOT, Finished, conform, run_script

TOY = ROOT / "tests" / "toy_family.py"
FOUND = "chain-eager-wrong-reduce_max"


def with_toy(*arguments, out):
    full = [sys.executable, TOY, *arguments, "--preload", PLANTED / "faults.py", "--out", out]
    done = subprocess.run(full, capture_output=True, text=True, cwd=ROOT, timeout=600)
    return Finished(done.returncode, done.stdout, done.stderr, out)


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    flags = ["--families", "chains", "--modes", "eager,aot_eager", "--world-sizes", "2"]
    return with_toy("run", *flags, out=tmp_path_factory.mktemp("toy") / "run")


@pytest.mark.slow
def test_a_toy_family_is_run_shrunk_and_reported(toy):
    assert len(TOY.read_text().splitlines()) < 60
    assert (toy.code, list(toy.new)) == (1, [FOUND]), toy.out + toy.err
    assert {result["family"] for result in toy.results} == {"chains"}
    assert {result["mode"] for result in toy.results if result["verdict"] == "pass"} == {"eager", "aot_eager"}
    finding = toy.new[FOUND]
    assert (finding["program"].count("all_reduce"), finding["program"].count("* 2")) == (1, 0)
    assert finding["title"] in (toy.folder / "report.html").read_text()
    assert "expected tensor" in run_script(toy.folder / finding["repro"]).stderr


@pytest.mark.slow
def test_its_stored_case_runs_again_where_the_family_is_known(toy, tmp_path):
    again = with_toy("replay", toy.folder, FOUND, out=tmp_path / "run")
    assert again.new[FOUND]["case"] == toy.new[FOUND]["case"]
    elsewhere = conform("replay", toy.folder, FOUND, out=tmp_path / "elsewhere")
    assert (elsewhere.code, elsewhere.results) == (2, [])
    assert "no family chains" in elsewhere.err
