import pytest

from conftest import ROOT, conform, stored_run
from harness import ConformError, fixes
from harness._case import Call, Case
from harness._judge.compare import Mismatch
from harness._judge.verdict import Judgement
from harness._render.builder import render
from harness._triage.failure import Failure
from harness._triage.findings_doc import findings_doc
from harness._triage.known import load_known
from harness._triage.matching import Matcher

KNOWN = ROOT / "cases" / "known.toml"
ENTRIES = load_known(KNOWN)
STEPPED = next(entry for entry in ENTRIES if entry.id == "dist.all_reduce-eager-wrong-layout_stepped")


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.id)
def test_each_entry_has_a_witness_and_a_remedy(entry, catalog):
    program = render(entry.witness, catalog)
    assert program.case == entry.witness
    assert entry.covers_calls(program.traits)
    assert entry.fix in fixes.available() or entry.workaround


def test_the_findings_page_is_current():
    assert (ROOT / "docs" / "findings.md").read_text() == findings_doc(ENTRIES), "run `make docs`"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_pasted_entry_reads_back_as_windows_saves_it(encoding, tmp_path):
    (tmp_path / "known.toml").write_bytes(STEPPED.to_toml().replace("\n", "\r\n").encode(encoding))
    assert load_known(tmp_path / "known.toml") == [STEPPED]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("traits =", "trait =", "key trait: unknown key"),
        ('"eager"', '"egaer"', "key modes"),
        ("trigger =", "# trigger =", "needs a `trigger`"),
        ("link =", 'torch = "2.9"\nlink =', "key torch"),
        ("options = { layout", "option = { layout", "key witness.calls.option"),
    ],
)
def test_a_mistake_is_named_with_its_entry(old, new, words, tmp_path):
    (tmp_path / "known.toml").write_text(STEPPED.to_toml().replace(old, new))
    with pytest.raises(ConformError, match=rf"known.toml: fault entry 1 \({STEPPED.id}\).*{words}"):
        load_known(tmp_path / "known.toml")


def test_an_error_in_what_uses_a_broken_result_is_the_same_fault(tmp_path):
    case = Case((Call("funcol.permute_tensor", (2, 2)),), options={"dynamic": "dynamic", "grad": "weights"})
    source = stored_run(tmp_path / "cases", [(case, "aot_eager")])
    done = conform("run", "--cases-from", source, "--modes", "aot_eager", out=tmp_path / "run")
    (result,) = done.results
    assert "must match the size" in result["message"]
    assert (done.code, result["finding"]) == (0, "funcol.permute_tensor-eager-error-multi_dim")


def test_ranges_match_the_base_version():
    assert STEPPED.model_copy(update={"torch": ">=2.8"}).covers_release("2.8.0a0+git1234")


@pytest.mark.parametrize(
    ("role", "control", "known"),
    [("result", "pass", True), ("result", "wrong", False), ("input", "pass", False)],
)
def test_an_entry_does_not_swallow_another_fault(catalog, role, control, known):
    def judged(verdict):
        return Judgement(verdict, mismatches=[Mismatch(0, 0, "x", role, "")])

    class Executor:
        def trial(self, program, mode):
            assert "layout" not in program.case.calls[0].options
            return judged(control)

    program = render(Case((Call("dist.all_reduce", (3,), {"layout": "stepped"}),)), catalog)
    entry, _ = Matcher(Executor(), catalog).explain(Failure(program, "eager", judged("wrong")), [STEPPED])
    assert (entry is STEPPED) == known


@pytest.mark.parametrize(("text", "known"), [("x has shape (3,), expected (2,)", True), ("x[0] is 1", False)])
def test_wrong_values_excuse_no_later_error(catalog, text, known):
    class Executor:
        def trial(self, program, mode):
            if "layout" not in program.case.calls[0].options:
                return Judgement("pass")
            return Judgement("wrong", mismatches=[Mismatch(0, 0, "x", "result", text)])

    program = render(Case((Call("dist.all_reduce", (3,), {"layout": "stepped", "after": "add"}),)), catalog)
    failure = Failure(program, "eager", Judgement("error"))
    assert (Matcher(Executor(), catalog).explain_consequence(failure, [STEPPED]) is STEPPED) == known


def test_a_fault_is_fixed_only_if_its_modes_were_run(tmp_path):
    op = "dist.all_reduce"
    passing = {"ops": [op], "verdicts": ["hang"], "traits": [], "trigger": [], "witness": Case((Call(op),))}
    entries = [
        STEPPED.model_copy(update={**passing, "id": name, "modes": modes, "backends": []})
        for name, modes in [("all-run", ["eager"]), ("partly-run", ["eager", "compiled"])]
    ]
    (tmp_path / "known.toml").write_text("\n".join(entry.to_toml() for entry in entries))
    flags = ["--known", tmp_path / "known.toml", "-k", op, "--modes", "eager", "--world-sizes", "2"]
    done = conform("run", *flags, out=tmp_path / "run")
    assert {name: finding["state"] for name, finding in done.findings.items()} == {"all-run": "fixed"}
