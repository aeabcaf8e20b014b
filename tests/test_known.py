import subprocess
import sys
from types import SimpleNamespace

import pytest

from conftest import ROOT, conform, stored_run
from harness import ConformError, fixes
from harness._families.collective.case import Call, Case
from harness._judge.compare import Mismatch
from harness._judge.verdict import Judgement
from harness._triage.failure import Failure
from harness._triage.findings_doc import findings_doc
from harness._triage.known import load_known
from harness._triage.matching import Matcher

KNOWN = ROOT / "cases" / "known.toml"
ENTRIES = load_known(KNOWN)
STEPPED = next(entry for entry in ENTRIES if entry.id == "dist.all_reduce-eager-wrong-layout_stepped")


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.id)
def test_each_entry_has_a_witness_and_a_remedy(entry, family, dataflow, dtensors):
    if entry.family == "training":
        assert all((ROOT / "examples" / "llama" / f"{name}.py").exists() for name in entry.ops)
    else:
        subject = {"collective": family, "dataflow": dataflow, "dtensor": dtensors}[entry.family].subject(entry.witness)
        assert subject.case == entry.witness
        assert entry.covers_calls(subject.traits)
    assert entry.fix in fixes.available() or entry.workaround
    assert entry.basis
    assert entry.seen_on or entry.unconfirmed


NOT_TORCHS_WORDS = [  # of CPython 3.10 to 3.14, and of the maths libraries
    "is an empty sequence",
    "argument is empty",
    "has no attribute",
    "by zero",
    "index out of range",
    "unhashable",
    "local variable",
    "MKL",
    "cuFFT",
    "CUBLAS",
]


def test_no_entry_quotes_python_or_a_maths_library():
    assert [(entry.id, words) for entry in ENTRIES for words in NOT_TORCHS_WORDS if words in entry.error] == []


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
        ("doc =", "# doc =", "needs `doc`"),
        ('"2.9.0"', '"2.9"', "key seen_on: write the release in full"),
        ("link =", 'absent_on = ["2.9.0"]\nlink =', "2.9.0 is in both"),
        ('"raw_memory"', '"raw"', "use one of raw_memory"),
        ("link =", "config = { cse = false }\nlink =", "name the option in full"),
        ("link =", "unconfirmed = true\nlink =", "take out `unconfirmed`"),
        ("link =", 'devices = ["gpu"]\nlink =', "key devices"),
        ("link =", 'torch = "2.9"\nlink =', "key torch"),
        ("options = { layout", "option = { layout", "key witness.calls.option"),
    ],
)
def test_a_mistake_is_named_with_its_entry(old, new, words, tmp_path):
    (tmp_path / "known.toml").write_text(STEPPED.to_toml().replace(old, new))
    with pytest.raises(ConformError, match=rf"known.toml: fault entry 1 \({STEPPED.id}\).*{words}"):
        load_known(tmp_path / "known.toml")


def test_an_entry_for_wrong_results_needs_evidence(tmp_path):
    (tmp_path / "known.toml").write_text(
        STEPPED.model_copy(update={"fix": "", "trigger": [], "predicts": {}}).to_toml()
    )
    with pytest.raises(ConformError, match="needs a `trigger`"):
        load_known(tmp_path / "known.toml")


@pytest.mark.slow
def test_an_error_in_what_uses_a_broken_result_is_the_same_fault(tmp_path):
    case = Case((Call("funcol.permute_tensor", (2, 2)),), options={"dynamic": "dynamic", "grad": "weights"})
    source = stored_run(tmp_path / "cases", [(case, "aot_eager")])
    done = conform("run", "--cases-from", source, "--modes", "aot_eager", out=tmp_path / "run")
    (result,) = done.results
    assert "must match the size" in result["message"]
    assert (done.code, result["finding"]) == (0, "funcol.permute_tensor-eager-error-multi_dim")


def test_ranges_match_the_base_version():
    assert STEPPED.model_copy(update={"torch": ">=2.8"}).covers_release("2.8.0a0+git1234")


def test_a_source_build_is_no_listed_release():
    entry = STEPPED.model_copy(update={"seen_on": ["2.9.0"], "absent_on": ["2.13.0"]})
    builds = ["2.9.0+cpu", "2.10.0", "2.13.0a0+git1234", "2.13.0+cpu", "2.14.0"]
    assert [entry.was_seen_on(build) for build in builds] == [True, False, False, False, False]
    assert [entry.covers_release(build) for build in builds] == [True, True, True, False, True]
    assert [entry.is_expected_on(build) for build in builds] == [True, True, True, False, False]


def test_dotted_keys_need_no_quotes(tmp_path):
    keys = 'config = { torch._functorch.config.cse = false }\npredicts = { dist.all_reduce = "raw_memory" }\n'
    (tmp_path / "known.toml").write_text(STEPPED.model_copy(update={"predicts": {}}).to_toml() + keys)
    (entry,) = load_known(tmp_path / "known.toml")
    assert (entry.config, entry.predicts) == ({"torch._functorch.config.cse": False}, {"dist.all_reduce": "raw_memory"})


def test_every_silent_entry_has_a_twin():
    script = "import hiding; print({entry.id for entry in hiding.silent_entries()} ^ set(hiding.TWINS))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT / "benchmarks", text=True) == "set()\n"


class Scripted:
    """An executor that gives a stepped case one judgement, and any cured case another."""

    def __init__(self, stepped, cured):
        self.stepped, self.cured = stepped, cured

    def trial(self, subject, mode, rigour="sure"):
        return self.stepped if "layout" in subject.case.calls[0].options and not subject.patch else self.cured

    def matcher(self, family):
        return Matcher(self, {family.name: family}, stands=lambda entry: True, is_draft=lambda entry: False)


def wrong(role="result", aspect="values"):
    return Judgement("wrong", mismatches=[Mismatch(0, 0, "x", role, "", aspect)])


@pytest.mark.parametrize(
    ("role", "cured", "known"),
    [
        ("result", Judgement("pass"), True),
        ("result", wrong(), False),
        ("result", Judgement("unknown"), False),
        ("result", Judgement("unsupported"), False),
        ("result", Judgement("graph-break", claimed=True), False),
        ("input", Judgement("pass"), False),
    ],
)
def test_only_a_cured_case_that_is_right_excuses_a_failure(family, role, cured, known):
    subject = family.subject(Case((Call("dist.all_reduce", (3,), {"layout": "stepped"}),)))
    entry = STEPPED.model_copy(update={"predicts": {}})
    account = Scripted(wrong(role), cured).matcher(family).explain(Failure(subject, "eager", wrong(role)), [entry])
    assert account.entries == ((entry,) if known else ())


@pytest.mark.parametrize(("aspect", "known"), [("shape", True), ("values", False)])
def test_wrong_values_excuse_no_later_error(family, aspect, known):
    subject = family.subject(Case((Call("dist.all_reduce", (3,), {"layout": "stepped", "after": "add"}),)))
    entry = STEPPED.model_copy(update={"predicts": {}, "fix": ""})
    matcher = Scripted(wrong(aspect=aspect), Judgement("pass")).matcher(family)
    assert (matcher.explain_consequence(Failure(subject, "eager", Judgement("error")), [entry]) is entry) == known


@pytest.mark.parametrize("is_draft", [True, False])
def test_cures_that_explain_nothing_are_not_tried_in_every_order(family, is_draft):
    options = {"before": "add", "after": "scale", "layout": "stepped", "reduce": "max", "group": "last"}
    subject = family.subject(Case((Call("dist.all_reduce", (3,), options),), 3, "int64"))
    loose = {"traits": [], "predicts": {}, "fix": ""}
    entries = [STEPPED.model_copy(update={**loose, "trigger": [name]}) for name in (*options, "dtype", "shape")]
    trials = []
    executor = SimpleNamespace(trial=lambda subject, mode, rigour: trials.append(subject) or wrong())
    matcher = Matcher(executor, {family.name: family}, stands=lambda entry: True, is_draft=lambda entry: is_draft)
    assert matcher.explain(Failure(subject, "eager", wrong()), entries).entries == ()
    assert len(entries) < len(trials) < 30


def test_a_fault_is_fixed_only_if_its_modes_were_run(tmp_path):
    op = "dist.all_reduce"
    passing = {"ops": [op], "verdicts": ["hang"], "traits": [], "trigger": [], "witness": Case((Call(op),))}
    entries = [
        STEPPED.model_copy(update={**passing, "id": name, "modes": modes, "backends": []})
        for name, modes in [("all-run", ["eager"]), ("partly-run", ["eager", "compiled"])]
    ]
    (tmp_path / "known.toml").write_text("\n".join(entry.to_toml() for entry in entries))
    flags = ["--known", tmp_path / "known.toml", "-k", "run", "--modes", "eager", "--world-sizes", "2"]
    done = conform("run", "--families", "collective", *flags, out=tmp_path / "run")
    assert {name: finding["state"] for name, finding in done.findings.items()} == {"all-run": "fixed"}
