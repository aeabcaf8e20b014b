from dataclasses import replace
from types import SimpleNamespace

import pytest

from conftest import ROOT, conform, stored_run
from harness import ConformError, fixes
from harness._backends import make_backend
from harness._families.collective.case import Call, Case
from harness._judge.compare import Mismatch
from harness._judge.verdict import Judgement
from harness._known.entries import load_known
from harness._known.faults import KnownFaults
from harness._known.findings_doc import findings_doc
from harness._known.matcher import Matcher, describes
from harness._passes import load_passes
from harness._trials.failure import Failure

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
    assert entry.is_confirmed or entry.backends in (["nccl"], ["* on cuda"])


@pytest.mark.parametrize("entry", [e for e in ENTRIES if e.family == "dataflow"], ids=lambda entry: entry.id)
def test_only_a_release_on_which_the_example_can_run_is_cleared(entry):
    passes = [load_passes(ROOT / "cases").passes[name] for name in entry.witness.passes]
    cleared = [release for release, has_it in entry.releases.items() if not has_it]
    assert all(each.exists_on(release, "cpu") for each in passes for release in cleared)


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
        ('"2.9.0"', '"2.9.0", "!2.9.0"', "2.9.0 is listed both"),
        ('"wrong result"', '"wrong results"', "use one of wrong, wrong result"),
        ("fix =", "config = { cse = false }\nfix =", "name the option in full"),
        ('"gloo"', '"gloo on gpu"', "key backends"),
        ("fix =", 'torch = "2.9"\nfix =', "key torch"),
        ("options = { layout", "option = { layout", "key witness.calls.option"),
    ],
)
def test_a_mistake_is_named_with_its_entry(old, new, words, tmp_path):
    (tmp_path / "known.toml").write_text(STEPPED.to_toml().replace(old, new))
    with pytest.raises(ConformError, match=rf"known.toml: fault entry 1 \({STEPPED.id}\).*{words}"):
        load_known(tmp_path / "known.toml")


@pytest.mark.slow
def test_an_error_in_what_uses_a_broken_result_is_the_same_fault(tmp_path):
    case = Case((Call("funcol.permute_tensor", (2, 2)),), options={"dynamic": "dynamic", "grad": "weights"})
    source = stored_run(tmp_path / "cases", [(case, "aot_eager")])
    done = conform("run", "--cases-from", source, "--modes", "aot_eager", out=tmp_path / "run")
    (result,) = done.results
    assert "must match the size" in result["message"]
    assert (done.code, result["finding"]) == (0, "funcol.permute_tensor-eager-error-multi_dim")


@pytest.mark.parametrize(
    ("build", "control", "applies"),
    [
        ("2.8.0", "2.9.0", True),
        ("2.9.0+cpu", "2.9.0", True),
        ("2.10.0", "2.9.0", True),
        ("2.13.0a0+git1234", "2.9.0", True),
        ("2.13.0+cpu", "2.13.0", False),
        ("2.17.0.dev20270101", "2.13.0", False),
    ],
)
def test_the_control_is_the_newest_listed_release_that_is_not_after_the_build(build, control, applies):
    entry = STEPPED.model_copy(update={"seen_on": ["!2.13.0", "2.9.0"]})
    assert (entry.control_for(build), entry.applies_to(build)) == (control, applies)


def test_dotted_keys_need_no_quotes(tmp_path):
    (tmp_path / "known.toml").write_text(STEPPED.to_toml() + "config = { torch._functorch.config.cse = false }\n")
    assert load_known(tmp_path / "known.toml")[0].config == {"torch._functorch.config.cse": False}


@pytest.mark.parametrize(
    ("keys", "migrated"),
    [
        ('seen_on = ["2.9.0"]\nabsent_on = ["2.8.0"]', {"seen_on": ["2.9.0", "!2.8.0"]}),
        ('seen_on = ["2.14.0"]\ntorch = ">=2.11,<2.15"', {"seen_on": ["2.14.0", "!2.15.0", "!2.16.0"]}),
        ('torch = ">=2.9.1"', {"seen_on": ["!2.8.0", "!2.9.0"]}),
        ('symptoms = ["result", "input"]', {"verdicts": ["wrong result", "wrong input", "hang"]}),
        ('backends = ["gloo"]\ndevices = ["cpu"]', {"backends": ["gloo on cpu"]}),
        ('devices = ["cuda"]\nunconfirmed = true', {"backends": ["* on cuda"], "seen_on": []}),
        ('link = "https://a"\nrelated = ["https://b"]', {"links": ["https://a", "near https://b"]}),
        ('trigger = ["a"]\nspills = true\nchange = { a = 1 }\nhit_rate = 0.5\npredicts = { a = "unwritten" }', {}),
    ],
)
def test_a_file_of_format_1_is_migrated_and_takes_new_entries(keys, migrated, tmp_path):
    plain = {"id": "old", "seen_on": [], "backends": [], "links": [], "verdicts": ["wrong", "hang"]}
    old = STEPPED.model_copy(update=plain)
    (tmp_path / "known.toml").write_text(f"format = 1\n{old.to_toml()}{keys}\n{STEPPED.to_toml()}")
    assert load_known(tmp_path / "known.toml") == [old.model_copy(update=migrated), STEPPED]
    (tmp_path / "known.toml").write_text(f"format = 2\n{old.to_toml()}{keys}\n")
    with pytest.raises(ConformError, match="unknown key"):
        load_known(tmp_path / "known.toml")


def test_an_example_on_a_mesh_keeps_its_ranks(dtensors):
    (listed,) = [entry for entry in ENTRIES if entry.id == "dtensor-nan-extremes"]
    entry = listed.model_copy(update={"seen_on": [], "backends": ["nccl"]})
    plan = SimpleNamespace(environment={"torch": "2.13.0"}, world_sizes=[1, 2], device="cuda")
    executor = SimpleNamespace(backend=make_backend("cuda", None).by_default(1))
    assert KnownFaults(plan, executor, {"dtensor": dtensors}, [entry]).witness(entry).case == entry.witness


def test_an_example_goes_to_its_own_entry(family):
    subject = family.subject(STEPPED.witness)
    wrong = Judgement("wrong", mismatches=[Mismatch(0, 0, "x", "result", "")])
    twin = STEPPED.model_copy(update={"id": "twin", "witness": Case((Call("dist.reduce"),))})
    assert (
        Matcher(SimpleNamespace(backend=make_backend("cpu", None)), {family.name: family}).described(
            Failure(subject, "eager", wrong), [twin, STEPPED]
        )
        is STEPPED
    )


@pytest.mark.parametrize(
    ("mismatch", "described"),
    [({}, True), ({"role": "gradient"}, False), ({"makers": (1,)}, False), ({"makers": (1, 0)}, True)],
)
def test_a_wrong_value_must_be_of_the_entrys_kind_and_come_from_its_call(family, mismatch, described):
    subject = family.subject(Case((Call("dist.all_reduce", options={"layout": "stepped"}), Call("dist.broadcast"))))
    judgement = Judgement("wrong", mismatches=[replace(Mismatch(0, 0, "x", "result", ""), **mismatch)])
    assert describes(STEPPED, Failure(subject, "eager", judgement)) == described


@pytest.mark.parametrize(("aspect", "known"), [("shape", True), ("values", False)])
def test_wrong_values_name_no_later_error(family, aspect, known):
    subject = family.subject(Case((Call("dist.all_reduce", (3,), {"layout": "stepped", "after": "add"}),)))
    bare = Judgement("wrong", mismatches=[Mismatch(0, 0, "x", "result", "", aspect)])
    matcher, entry = (
        Matcher(SimpleNamespace(backend=make_backend("cpu", None), trial=lambda *_: bare), {family.name: family}),
        STEPPED.model_copy(update={"fix": ""}),
    )
    assert (matcher.name(Failure(subject, "eager", Judgement("error")), [entry]) is entry) == known


def test_a_fault_is_fixed_only_if_its_modes_were_run(tmp_path):
    op = "dist.all_reduce"
    passing = {"ops": [op], "verdicts": ["hang"], "traits": [], "seen_on": ["2.12.1"], "witness": Case((Call(op),))}
    entries = [
        STEPPED.model_copy(update={**passing, "id": name, "modes": modes, "backends": []})
        for name, modes in [("all-run", ["eager"]), ("partly-run", ["eager", "compiled"])]
    ]
    (tmp_path / "known.toml").write_text("\n".join(entry.to_toml() for entry in entries))
    flags = ["--known", tmp_path / "known.toml", "-k", "run", "--modes", "eager", "--world-sizes", "2"]
    done = conform("run", "--families", "collective", *flags, out=tmp_path / "run")
    assert {name: finding["state"] for name, finding in done.findings.items()} == {"all-run": "fixed"}
