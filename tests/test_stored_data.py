"""A run folder is data: what conform wrote runs again, and nothing else does. A payload only touches a marker file."""

import json
import shlex
import shutil
from dataclasses import asdict, replace
from random import Random

import pytest

from conftest import ROOT, conform, dtensor_case, stored_run
from harness._cli import bisect
from harness._cli.main import _parser, main
from harness._errors import ConformError
from harness._families.collective.case import Call, Case
from harness._families.dtensor import edits, grammar
from harness._families.dtensor.case import Call as DTensorCall
from harness._families.dtensor.case import Case as DTensorCase
from harness._families.dtensor.catalog import load_catalog
from harness._families.dtensor.library import Library
from harness._families.files import read, read_all
from harness._families.registry import FAMILIES
from harness._families.script import Scripts
from harness._families.stored import Own, Refused
from harness._families.training import Trainings
from harness._known.entries import load_known
from harness._program.nodes import Inapplicable
from harness._report.pages import _replay_command
from harness._session.given import own_code
from harness._session.stored_settings import with_stored_defaults
from harness._settings import Options, shipped_plans
from harness._store import writer
from harness._store.reader import StoredRun
from harness._store.records import Finding

CASES, RELEASED = ROOT / "cases", ROOT / "tests" / "released"
PLAIN = Case((Call("dist.all_reduce"),))
PROGRAM = "import torch\ndef inputs(rank, size, device): return [torch.ones(2)]\ndef program(x): return x + 1\n"


@pytest.fixture
def touch(tmp_path):
    yield f"open({str(tmp_path / 'marker')!r}, 'w').close()"
    assert not (tmp_path / "marker").exists()


def spec_of(code, **changes):
    return asdict(dtensor_case(code, (2,), "S0")) | changes


def folder_with(folder, family, spec, settings=None, **environment):
    """Its one case is `case`, and its one finding `found`."""
    stored_run(folder, [(PLAIN, "eager")])
    result = json.loads((folder / "results.jsonl").read_text()) | {"family": family, "spec": spec, "case": "case"}
    (folder / "results.jsonl").write_text(json.dumps(result) + "\n")
    run = json.loads((folder / "run.json").read_text())
    run |= {"settings": settings or {}, "environment": run["environment"] | environment}
    (folder / "run.json").write_text(json.dumps(run))
    facts = {"family": family, "spec": spec, "case": "case", "world_size": 2, "modes": ["eager"], "state": "new"}
    words = {"id": "found", "op": "dist.all_reduce", "title": "", "message": "", "repro": "repro/found.py"}
    writer.append(folder, writer.FINDINGS, Finding(**facts, **words, verdict="wrong"))
    return folder


def drawn_forms(library, name, random=None):
    """Each sample, in place and with `out=`, as it is drawn and shrunk."""
    dtypes = library.dtypes(name)
    samples = {each.code: each for dtype in dtypes for each in library.samples(name, dtype)}.values()
    for sample in random.sample(list(samples), min(3, len(samples))) if random else samples:
        out = f"{sample.code[:-1]}, out=x{len(sample.operands)})" * (sample.takes_out and sample.code[-1] == ")")
        operands = tuple(replace(each, placements=("R",)) for each in (*sample.operands, sample.operands[0]))
        for code in filter(None, (sample.code, sample.in_place, out)):
            call = DTensorCall(f"dtensor.{name}", code)
            case = DTensorCase((2,), operands, (call,)).without_calls()
            yield from (case, replace(case, calls=(call.renamed({"x0": "y0", "x1": "x13"}),)))
            yield from (*edits.smaller(case, resize=True), *edits.plainer(case, resize=True))


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_what_the_library_gives_loads(dtensors, whole):
    library, random = Library(load_catalog(CASES)), Random(0)
    extras = sorted({extra.op for extra in library.catalog.extra})
    for name in library.names if whole else [*extras, "__getitem__", "einsum", *random.sample(library.names, 40)]:
        for case in set(drawn_forms(library, name, None if whole or name in extras else random)):
            assert dtensors.load(asdict(case)) == case


def test_every_witness_and_its_edits_load():
    families, own = {name: family(CASES) for name, family in FAMILIES.items()}, own_code(Options(strict=True))
    for entry in (entry for entry in load_known(CASES / "known.toml") if entry.witness):
        family = families[entry.family]
        for case in (entry.witness, *family.smaller(entry.witness), *family.plainer(entry.witness)):
            assert case.calls == [] or family.load(asdict(case), own) == case


@pytest.mark.parametrize("run", ["run", "passes/run", "dtensor/run"])
def test_released_cases_load(run):
    families, stored = {name: family(CASES) for name, family in FAMILIES.items()}, StoredRun.open(RELEASED / run)
    for each in (*stored.results(), *stored.skipped(), *stored.findings()):
        assert families[each.family].load(each.spec).world_size == each.world_size


def test_an_operation_that_only_another_opinfo_has_loads(dtensors, monkeypatch):
    assert dtensors.load(spec_of("torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(x0, x0, x0)"))
    monkeypatch.setattr(grammar, "_sampled", frozenset)
    for code in ("torch.linalg.det(x0)", "F.tanhshrink(x0)", "F.conv1d(x0, x0)", "x0.add_(1)", "torch.ops.aten.t(x0)"):
        assert grammar.is_operation.__wrapped__(code)
    with pytest.raises(Inapplicable, match=r"has no torch\.of_a_later_release"):
        dtensors.load(spec_of("torch.of_a_later_release(x0)"))


@pytest.mark.parametrize(
    "code",
    [
        *("{}, x0", "x0.add({})", "x0.add(1, alpha={})", "x0[{}]", "x0.sin()\n{}", "x0.apply_(lambda _: {})"),
        *("x0.redistribute(placements={})", "x0.grad, x1.grad = x2, x3\n{}", "torch.add(x0, [{} for _ in x0])"),
        *("torch.save(x0, 'marker')", "torch.ops.aten.save(x0, 'marker')", "torch.from_file('marker', out=x0)"),
        *("torch.load('marker')", "F.torch.save(x0, 'marker')", "x0.numpy().tofile('marker')", "x0.__class__"),
        *("torch.os.getcwd()", "torch.compile(x0)", "torch.add(x0, torch.save)", "x0.add(*x0)", "x0.add(**x0)"),
        *("x0.to(device='cuda')", "x0.add(9**9**9)", "x0.add(f'{{x0}}')", "x0._reshape_alias((9,), (9,))", "x0.add"),
        *("'a'.split(x0)", "x0.(", "x0.\0", pytest.param("x0" + ".T" * 20000, id="deep")),
    ],
)
def test_foreign_code_is_refused(dtensors, touch, code):
    with pytest.raises(Refused, match="no operation on tensors"):
        dtensors.load(spec_of(code.format(touch)))


def test_a_witness_vouches_only_for_its_own_code(dtensors, touch):
    witness = dtensor_case("print(x0, 1, end='')", (2,), "S0")
    own = Own(witnesses=[witness])
    assert dtensors.load(spec_of("print(y1)"), own)
    for code, vouched in (("print(x0)", Own()), (f"print(x0, {touch})", own), ("print(x0, 1, sep='')", own)):
        with pytest.raises(Refused):
            dtensors.load(spec_of(code), vouched)


def test_other_fields_that_become_source_are_refused(family, dataflow, dtensors, touch):
    operand, call, huge = spec_of("x0")["operands"][0], {"op": "dtensor.t", "code": "x0.t()"}, [1 << 20] * 2
    pasted, placed = f"float32 if {touch} else torch.float32", [f'Psum" if {touch} else "sum']
    start, gather = {"op": "input", "shape": [2]}, {"op": "funcol.all_reduce", "of": [1]}
    bad_operands = [{"dtype": pasted}, {"placements": placed}, {"values": touch}, {"shape": huge}, {"shape": [touch]}]
    bad_cases = [{"dtype": pasted}, {"dtype": "save"}, {"world_size": 10**9}, {"seed": touch}, {"calls": []}]
    bad_cases += [{"options": {"compiled_for": each}} for each in (touch, "1048576x1048576")]
    bad_cases += [{"calls": [{"op": "dist.all_reduce", "shape": each}]} for each in (huge, [0, *huge], [-1], [touch])]
    bad_parts = [{"op": "cast", "of": [0], "options": {"dtype": pasted}}, start | {"shape": huge}]
    bad_parts += [start | {"options": each} for each in ({"dtype": "save"}, {"fill": touch}, {touch: "yes"})]
    specs = [
        *((dtensors, spec_of("x0.t()", operands=[operand | each])) for each in bad_operands),
        *((dtensors, spec_of("x0.t()", calls=[call | each])) for each in ({"to": placed}, {"op": f"dtensor.{touch}"})),
        *((dtensors, spec_of("x0.t()", **each)) for each in ({"incoming": placed}, {"mesh": huge}, {"mesh": [-1, -2]})),
        *((family, PLAIN.to_json() | each) for each in bad_cases),
        *((dataflow, {"parts": [start, each, gather]}) for each in bad_parts),
        *((dataflow, {"parts": [start]} | each) for each in ({"world_size": 10**9}, {"options": {"late": touch}})),
    ]
    for loader, spec in specs:
        with pytest.raises(Refused):
            loader.load(spec)


def test_a_stored_option_only_picks_among_those_on_offer(family, touch):
    spec = Case((Call("dist.all_reduce", options={"name": touch, touch: 1}),), options={"read": touch}).to_json()
    assert family.subject(family.load(spec)).case == PLAIN


def test_a_file_runs_only_from_a_path_that_the_user_named(tmp_path, touch):
    (path := tmp_path / "mine.py").write_text(PROGRAM)
    family, spec = Scripts(CASES), {"file": str(path), "source": touch, "world_size": 2}
    with pytest.raises(Refused, match="--file"):
        family.load(spec)
    case = family.load(spec | {"file": "/elsewhere/mine.py"}, Own(read_all([path])))
    assert (case.file, case.source) == (str(path), PROGRAM)


def test_a_shipped_plan_runs_from_the_shipped_file(tmp_path, touch):
    family, path = Trainings(CASES), shipped_plans() / "plan_ddp.py"
    spec = {"file": str(path), "source": touch, "world_size": 2, "steps": 3, "dtype": "", "seed": 0}
    for folder in (path.parent, "/their/site-packages/harness/_llama", "/their/examples/llama"):
        case = family.load(spec | {"file": f"{folder}/plan_ddp.py"})
        assert (case.file, case.source) == (str(path), read(path))
    edited = shutil.copy(path, tmp_path)
    assert family.load(spec, Own(read_all([edited]))).file == edited
    for change in ({"file": edited}, {"file": "/examples/llama/other.py"}, {"dtype": touch}, {"steps": 10**12}):
        with pytest.raises(Refused):
            family.load(spec | change)


@pytest.mark.parametrize(
    ("settings", "environment", "words"),
    [
        ({"cases": "/their/cases"}, {}, "give --cases"),
        ({"config": ["torch._inductor.config.post_grad_custom_pre_pass=lambda graph: 0"]}, {}, "give --config"),
        ({"config": ["torch._inductor.config.cpp.cxx=their-compiler"]}, {}, "give --config"),
        ({"config": ["torch.a.__main__.config.b=1"]}, {}, "give --config"),
        ({"config": "x"}, {}, "no list"),
        ({}, {"backend": 'gloo", print(), "'}, "no name"),
        ({}, {"device": "../x"}, "unknown device"),
    ],
)
def test_settings_that_name_code_are_not_taken(tmp_path, settings, environment, words):
    stored = StoredRun.open(folder_with(tmp_path / "run", "collective", PLAIN.to_json(), settings, **environment))
    with pytest.raises(ConformError, match=words):
        with_stored_defaults(Options(only="found"), stored)


def test_plain_switches_are_kept(tmp_path):
    config = ["torch._functorch.config.cse=false", "torch._inductor.config.unroll_reductions_threshold=4"]
    stored = StoredRun.open(folder_with(tmp_path / "run", "collective", PLAIN.to_json(), {"config": config}))
    assert with_stored_defaults(Options(only="found"), stored)[0].config == config


def test_the_replay_command_and_bisect_have_the_flags_that_are_needed(tmp_path, touch, monkeypatch, capsys):
    (path := tmp_path / "my file.py").write_text(PROGRAM)
    settings = {"cases": str(RELEASED / "cases"), "preload": str(path), "config": ["torch._dynamo.config.a=word"]}
    spec = {"file": str(path), "source": touch, "world_size": 2}
    stored = StoredRun.open(folder_with(tmp_path / "run", "script", spec, settings))
    command = shlex.split(_replay_command(stored, stored.findings()[0]))
    assert _parser().parse_args(command[1:]).own_files == [str(path)]
    passed, flags = [], dict(zip(command[4::2], command[5::2], strict=True))
    monkeypatch.setattr(bisect, "_shows", lambda _, __, release, given: passed.append(given) or release == "2.9.0")
    every, start = [f"{k}={v}" for k, v in flags.items()], ["bisect", *command[2:4], "--good=2.8.0", "--bad=2.9.0"]
    for flag in ("--cases", "--preload", "--config", "--file"):
        assert main([*start, *(each for each in every if not each.startswith(flag))]) == 2
        assert f"give {flag}" in capsys.readouterr().err
    assert not passed
    assert (main([*start, *every]), sorted(passed[0])) == (0, sorted(every))


def test_a_replay_refuses_before_it_makes_a_folder(tmp_path, touch):
    source = folder_with(tmp_path / "theirs", "dtensor", spec_of(f"{touch} or x0.t()"))
    done = conform("replay", source, "found", "--modes=eager", out=tmp_path / "run")
    assert (done.code, len(done.err.splitlines()), done.folder.exists()) == (2, 1, False)
    assert "stored case 'case' has the code" in done.err


def test_a_replay_runs_the_named_file(tmp_path, touch):
    (path := tmp_path / "mine.py").write_text(PROGRAM)
    source = folder_with(tmp_path / "theirs", "script", {"file": "/their/mine.py", "source": touch, "world_size": 2})
    done = conform("replay", source, "found", "--modes=eager", "--file", path, out=tmp_path / "run")
    assert (done.code, [each["verdict"] for each in done.results]) == (0, ["pass"])


@pytest.mark.slow
def test_a_refused_finding_is_not_carried(tmp_path, touch):
    source = folder_with(tmp_path / "theirs", "collective", PLAIN.to_json() | {"dtype": touch})
    done = conform("run", "--carry", source, "-k", "carried", "--modes=eager", out=tmp_path / "run")
    assert (done.code, "has the dtype" in done.err) == (2, True)
