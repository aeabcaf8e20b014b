"""Passes as data, the proof that they fired, and who gets the blame."""

import shutil
import subprocess
from dataclasses import replace
from fnmatch import fnmatchcase

import pytest

from conftest import PLANTED, ROOT, UNDER_TEST, conform, run_script, stored_run
from harness import ConformError
from harness._config import as_code, parse_setting
from harness._families.dataflow.family import Dataflow
from harness._families.dataflow.flow import Flow, Part
from harness._known.entries import load_known
from harness._passes import load_passes
from harness._program import prelude

GATHER, SCATTER, REDUCE = "funcol.all_gather_tensor", "funcol.reduce_scatter_tensor", "funcol.all_reduce"
CASES, NEW_PASS = ROOT / "cases", "torch._inductor.config.b2b_gemm_pass"
SHIPPED = load_passes(CASES)
ENTRIES = [entry for entry in load_known(CASES / "known.toml") if entry.family == "dataflow"]


def flow(*calls, then=(), **passes):
    """Each call is (op, shape) or (op, shape, options), and gets an input of its own."""
    parts = []
    for op, shape, *options in calls:
        parts += [Part("input", shape=shape), Part(op, (len(parts),), options=dict(*options))]
    return Flow((*parts, *then), passes=passes)


def rerun(folder, dataflow, flows, *flags):
    source = stored_run(folder / "cases", [(dataflow.subject(each), "inductor") for each in flows])
    return conform("run", "--cases-from", source, "--modes", "inductor", *flags, out=folder / "run")


@pytest.fixture(scope="module")
def planted(dataflow, tmp_path_factory):
    flows = [
        flow((GATHER, (2,)), bucket_all_gathers="on", bucket_all_reduces="on"),
        flow((GATHER, (2,)), (GATHER, (3,)), bucket_all_gathers="small"),
        flow(*[(GATHER, (2,))] * 5, (REDUCE, (2,)), bucket_all_gathers="on", reorder_for_overlap="on"),
        flow((GATHER, (2,)), (GATHER, (2,), {"group": "twin"}), reorder_for_overlap="raise_comms"),
    ]
    return rerun(tmp_path_factory.mktemp("passes"), dataflow, flows, "--preload", PLANTED / "in_passes.py")


def blamed_on(done, name):
    (finding,) = [each for each in done.new.values() if each["where"][:1] == [name]]
    return finding


def test_a_pass_is_tested_only_by_the_graphs_that_it_changed(planted):
    alone, bucketed = planted.results[:2]
    assert (alone["verdict"], bucketed["verdict"]) == ("pass", "pass")
    assert ["bucket_all_gathers" in each["fired"] for each in (alone, bucketed)] == [False, True]
    summary = (planted.folder / "summary.md").read_text()
    assert "| bucket_all_reduces | 1 | 0 | not tested |" in summary
    assert "| bucket_all_gathers | 4 | 3 | 2 wrong, 1 pass |" in summary


def test_a_fault_is_shrunk_and_its_pass_is_named(planted):
    finding = blamed_on(planted, "bucket_all_gathers")
    assert (finding["where"], finding["program"].count("funcol.")) == (["bucket_all_gathers"], 2)
    assert "because of bucket_all_gathers" in finding["title"]
    repro = (planted.folder / finding["repro"]).read_text()
    assert "\ntorch._inductor.config.bucket_all_gathers_fx = 'all'\n" in repro
    assert "reorder" not in repro
    assert "simdlen" not in repro
    draft = (planted.folder / "issues" / f"{finding['id']}.md").read_text()
    before, after = draft.split("The graph before it:")[1].split("###")[0].split("And after:")
    assert [each.count("functional.all_gather_into_tensor") for each in (before, after)] == [2, 1]
    assert "| on | wrong |\n| off | pass |" in draft


def test_a_swap_is_caught_though_the_values_agree(planted):
    assert blamed_on(planted, "reorder_for_overlap")["message"].startswith("the values are right, but rank 0's")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bucket_all_gathers", "reorder_for_overlap"])
def test_the_repro_fails_with_the_pass_and_not_without(planted, name, tmp_path):
    finding = blamed_on(planted, name)
    script = (planted.folder / finding["repro"]).read_text()
    (tmp_path / "on.py").write_text(script)
    (tmp_path / "off.py").write_text(script.replace("def main(", finding["switches"][0]["off"] + "def main("))
    on, off = (run_script(tmp_path / f"{each}.py") for each in ("on", "off"))
    assert (on.returncode, "AssertionError: rank" in on.stderr, off.returncode) == (1, True, 0), off.stderr


@pytest.mark.slow
def test_a_second_fault_does_not_hide_behind_a_known_one(dataflow, tmp_path):
    joined = flow((SCATTER, (4,)), (SCATTER, (4,)), then=[Part("add_alpha", (1, 3))], dedup_reduce_scatters="on")
    done = rerun(tmp_path, dataflow, [joined], "--preload", PLANTED / "in_passes.py")
    assert "alpha" not in blamed_on(done, "dedup_reduce_scatters")["program"]


@pytest.mark.slow
def test_the_words_or_the_steps_of_a_known_fault_do_not_excuse_another(dataflow, tmp_path):
    wide = Part("input", shape=(2, 2), options={"dtype": "float64"})
    joined = Flow((wide, Part(REDUCE, (0,)), Part("cat_last", (0, 1))), passes={"reorder_for_overlap": "on"})
    quotient = Part("input", shape=(2,)), Part("halve", (0,)), Part(REDUCE, (1,))
    raising = Flow(quotient, passes={"fallback_by_default": "on", "fuse_ddp_communication": "on"})
    done = rerun(tmp_path, dataflow, [joined, raising], "--preload", PLANTED / "in_passes.py")
    assert blamed_on(done, "reorder_for_overlap")["verdict"] == "wrong"
    assert blamed_on(done, "fallback_by_default")["verdict"] == "error"
    assert done.findings.keys() == done.new.keys()


@pytest.mark.slow
def test_a_commonplace_error_is_not_excused_without_its_cure(dataflow, tmp_path):
    narrow = Part("input", shape=(2, 2), options={"dtype": "int8"})
    unbound = Flow((narrow, Part(REDUCE, (0,))), passes={"reorder_for_overlap": "on"})
    updated = Part("input", shape=(2, 4)), Part("funcol.reduce_scatter_tensor", (0,)), Part("custom_in_place", (1,))
    asserting = Flow(updated, options={"dynamic": "dynamic"}, passes={"bucket_reduce_scatters": "on"})
    done = rerun(tmp_path, dataflow, [unbound, asserting], "--preload", PLANTED / "in_passes.py")
    assert "UnboundLocalError" in blamed_on(done, "reorder_for_overlap")["message"]
    assert "AssertionError" in blamed_on(done, "bucket_reduce_scatters")["message"]
    assert done.findings.keys() == done.new.keys()


@pytest.mark.slow
def test_a_fault_beside_a_wrongly_copied_bucket_member_is_new(dataflow, tmp_path):
    witness = next(entry.witness for entry in ENTRIES if entry.id == "dataflow-bucket-copy-wrong-member")
    wide = [replace(part, options={"dtype": "float64"}) if part.op == "input" else part for part in witness.parts]
    both = Flow(tuple(wide), passes={"bucket_reduce_scatters": "on", "reorder_for_overlap": "on"})
    done = rerun(tmp_path, dataflow, [both], "--preload", PLANTED / "in_passes.py")
    assert blamed_on(done, "reorder_for_overlap")["verdict"] == "wrong"


@pytest.mark.slow
def test_a_fault_in_a_graph_that_differs_by_rank_is_not_excused_for_that(dataflow, tmp_path):
    steps = [
        ("scale", 3),
        ("gram", 3),
        ("matmul", 3, 5),
        ("gram", 4),
        ("matmul", 4, 7),
        ("add", 6, 8),
        ("own_chunk", 9),
    ]
    then = [Part(kind, tuple(operands)) for kind, *operands in steps]
    gram = flow((REDUCE, (2,)), (GATHER, (2, 3)), then=then, decompose_collectives="on")
    done = rerun(tmp_path, dataflow, [gram], "--preload", PLANTED / "in_passes.py")
    assert blamed_on(done, "decompose_collectives")["program"].count("funcol.") == 1


@pytest.mark.slow
def test_a_pass_that_left_a_send_alone_does_not_excuse_its_wrong_value(dataflow, tmp_path):
    calls = (REDUCE, (2,)), (REDUCE, (3,)), ("dist.batch_isend_irecv", (2,))
    case = flow(*calls, bucket_all_reduces="on", compiled_p2p="on")
    done = rerun(tmp_path, dataflow, [case], "--preload", PLANTED / "in_passes.py")
    assert blamed_on(done, "compiled_p2p")["verdict"] == "wrong"


@pytest.mark.slow
def test_a_cure_that_takes_the_wrong_send_away_does_not_excuse_it(dataflow, tmp_path):
    """The reordering fires, and the send makes the ranks' graphs differ. But a lone call cannot be out of step."""
    case = flow((SCATTER, (2,)), ("dist.batch_isend_irecv", (2,)), reorder_for_overlap="on", compiled_p2p="on")
    done = rerun(tmp_path, dataflow, [case], "--preload", PLANTED / "in_passes.py")
    assert "reorder_for_overlap" in {name for each in done.results for name in each["fired"]}
    assert blamed_on(done, "compiled_p2p")["verdict"] == "wrong"


@pytest.mark.slow
def test_an_all_reduce_of_unlike_layouts_does_not_excuse_another_with_the_same_cure(dataflow, tmp_path):
    witness = next(entry.witness for entry in ENTRIES if entry.id == "dataflow-fallback-inplace-layouts")
    beside = Part("input", shape=(3, 3)), Part("matmul", (3, 3)), Part(REDUCE, (4,)), Part("sub", (5, 4))
    case = replace(witness, parts=(*witness.parts, *beside))
    done = rerun(tmp_path, dataflow, [case], "--preload", PLANTED / "in_reinplacing.py")
    assert " @ " in blamed_on(done, "inplace_collectives")["program"]


@pytest.mark.slow
def test_a_fault_in_an_iterated_gram_product_is_not_excused_by_the_known_ones(dataflow, tmp_path):
    steps = [("gram", 1), ("matmul", 1, 2), ("gram", 3), ("matmul", 3, 4), ("own_chunk", 5)]
    start = Part("input", shape=(2, 3), options={"fill": "bits"}), Part(GATHER, (0,))
    parts = (*start, *(Part(kind, tuple(operands)) for kind, *operands in steps))
    iterated = Flow(parts, passes={"decompose_collectives": "on"}, seed=62)
    done = rerun(tmp_path, dataflow, [iterated], "--preload", PLANTED / "in_passes.py")
    assert blamed_on(done, "decompose_collectives")["verdict"] == "wrong"


@pytest.mark.slow
def test_an_unwritten_buffer_and_a_fault_of_vector_kernels_are_found(dataflow, tmp_path):
    integers = Part("input", shape=(4, 17), options={"dtype": "int32"})
    vectorised = flow((REDUCE, (2,)), then=[integers, Part(GATHER, (2,)), Part("scale", (3,))])
    flows = [flow(("funcol.broadcast", (4, 17)), buffer_reuse="off"), vectorised]
    done = rerun(tmp_path, dataflow, flows, "--preload", PLANTED / "in_passes.py")
    assert blamed_on(done, "vectorize")["program"].count("funcol.") == 1
    (unwritten,) = [each for each in done.new.values() if not each["where"]]
    assert "is 1.5365" in unwritten["message"]  # what four bytes of the poison are as a float


@pytest.mark.slow
def test_a_call_that_a_pass_moves_to_another_group_is_found(dataflow, tmp_path):
    mesh = flow((REDUCE, (2,)), (REDUCE, (2,), {"group": "split"}), bucket_all_reduces="on")
    done = rerun(tmp_path, dataflow, [mesh], "--preload", PLANTED / "in_passes.py")
    repro = done.folder / blamed_on(done, "bucket_all_reduces")["repro"]
    assert "AssertionError: rank" in run_script(repro).stderr


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [2, 4])
def test_every_traced_call_is_right_in_a_split_world(world_size, dataflow, family, tmp_path):
    newer = "funcol.gather", "funcol.reduce", "funcol.scatter"
    calls = [(n, (4,), {"group": "split"}) for n, op in family.catalog.items() if op.traced and n not in newer]
    done = rerun(tmp_path, dataflow, [replace(flow(*calls), world_size=world_size)])
    assert [(each["verdict"], each["collectives"]) for each in done.results] == [("pass", len(calls))]


@pytest.mark.slow
def test_a_leaf_that_reaches_no_result_is_no_finding(dataflow, tmp_path):
    leaf, cast = Part("input", shape=(2,), options={"grad": "yes"}), Part("cast", (0,), options={"dtype": "int32"})
    done = rerun(tmp_path, dataflow, [Flow((leaf, cast, Part(GATHER, (1,))))])
    assert [each["verdict"] for each in done.results] == ["pass"]


@pytest.mark.slow
def test_config_switches_on_a_new_pass_and_is_blamed(dataflow, tmp_path):
    flags = ["--preload", PLANTED / "in_passes.py"]
    done = rerun(tmp_path, dataflow, [flow((REDUCE, (2,)), (GATHER, (2,)))], *flags, "--config", f"{NEW_PASS}=true")
    finding = blamed_on(done, NEW_PASS)
    assert f"\n{NEW_PASS} = True\n" in (done.folder / finding["repro"]).read_text()
    assert list(conform("replay", done.folder, finding["id"], *flags, out=tmp_path / "again").new) == [finding["id"]]
    off = conform("replay", done.folder, finding["id"], *flags, f"--config={NEW_PASS}=False", out=tmp_path / "off")
    assert off.code == 0


@pytest.mark.slow
def test_check_takes_config_and_a_hang_says_where_the_ranks_part(tmp_path):
    (tmp_path / "parting.py").write_text(
        "import torch, torch.distributed as dist, torch._inductor.config as config\n"
        "def inputs(rank, world_size, device): return [torch.ones(8)]\n"
        "def program(x):\n"
        "    dist.all_reduce(x)\n"
        "    if config.b2b_gemm_pass and dist.get_rank(): dist.broadcast(x, 0)\n"
        "    else: dist.all_reduce(x)\n"
    )
    flags = ["--modes=eager", "--timeout=2", f"--config={NEW_PASS}=True"]
    (finding,) = conform("check", tmp_path / "parting.py", *flags, out=tmp_path / "run").new.values()
    assert "rank 0's collective 2 is all_reduce of 8 Float, and rank 1's is broadcast of 8 Float" in finding["message"]


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--passes=dedup_reduce_scatters", "the pass dedup_reduce_scatters was not tested: it changed no graph"),
        ("--passes=bucket", "--passes has no pass 'bucket'"),
        pytest.param("--config=torch._inductor.config.bukcet=1", "bukcet", marks=pytest.mark.slow),
        pytest.param("--config=torch._inductor.config.dce=no", "'no' is a string", marks=pytest.mark.slow),
    ],
)
def test_what_was_asked_for_and_not_tested_exits_2(flag, words, dataflow, tmp_path):
    source = stored_run(tmp_path / "cases", [(dataflow.subject(flow((GATHER, (2,)))), "eager")])
    done = conform("run", "--cases-from", source, "--modes=eager", flag, out=tmp_path / "run")
    assert (done.code, words in done.err) == (2, True), done.err


@pytest.mark.slow
def test_the_quick_profile_fires_each_bucketing_pass_and_compiles_each_traced_call(family, tmp_path):
    done = conform("run", "--families", "dataflow", out=tmp_path / "run", unhurried=True)
    assert done.code == 0, done.out + done.err
    witnesses = {entry.id for entry in ENTRIES}
    fired = {name for each in done.results if each["finding"] not in witnesses for name in each["fired"]}
    assert fired >= {"bucket_all_gathers", "bucket_reduce_scatters", "bucket_all_reduces"}
    passed = [each for each in done.results if (each["mode"], each["verdict"]) == ("inductor", "pass")]
    traced = {
        name
        for name, op in family.catalog.items()
        if op.traced and hasattr(getattr(prelude, op.function.split(".")[0]), op.function.split(".")[1])
    }
    assert {op for each in passed for op in each["ops"]} >= traced != set()
    assert set(done.findings) >= {entry.id for entry in ENTRIES if entry.was_seen_on(done.run["environment"]["torch"])}


@pytest.mark.slow
def test_leaving_a_pass_off_avoids_its_fault(dataflow, tmp_path):
    witnesses = [entry.witness for entry in ENTRIES if entry.workaround.startswith("Leave")]
    without = [replace(each, passes={}) for each in witnesses if "compiled_p2p" not in each.passes]
    done = rerun(tmp_path, dataflow, without, "--strict")
    assert [each["verdict"] for each in done.results] == ["pass"] * len(without)


def test_every_communication_option_has_a_pass_or_a_reason():
    found = subprocess.check_output([UNDER_TEST, ROOT / "tests" / "list_options.py"], text=True).split()
    used = {name for p in SHIPPED.passes.values() for each in (p.on, p.off, *p.variants.values()) for name in each}
    assert len(found) > 15
    assert not [name for name in found if name not in used and not any(fnmatchcase(name, g) for g in SHIPPED.left_out)]


@pytest.mark.parametrize(
    ("typed", "code"),
    [("TRUE", "True"), (" all ", "'all'"), ("'all'", "'all'"), ("['a', 2.5]", "['a', 2.5]"), ("lambda i: 2", None)],
)
def test_a_setting_is_read_as_typed(typed, code):
    assert as_code([parse_setting(f"{NEW_PASS} ={typed}")]).endswith(f"{NEW_PASS} = {code or typed}\n")


@pytest.mark.parametrize("typed", ["dce=True", NEW_PASS, f"{NEW_PASS}=[sink_waits]"])
def test_an_unclear_setting_is_refused(typed):
    with pytest.raises(ValueError, match=r"in full|NAME=VALUE|quotes"):
        parse_setting(typed)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("provoked_by =", "provoked =", "pass.bucket_all_gathers.provoked: unknown key"),
        ('"fsdp"]', '"fspd"]', "no graph is called 'fspd'"),
        ("narrow = true", "costly = true", "costly is for a pass that is on by default"),
        ("bucketing:merge", "bucketing.merge", "module:function"),
    ],
)
def test_a_mistake_in_the_passes_is_named(old, new, words, tmp_path):
    shutil.copy(CASES / "all_reduce.py", tmp_path)
    text = (CASES / "passes.toml").read_text()
    (tmp_path / "passes.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_passes(tmp_path) == SHIPPED
    (tmp_path / "passes.toml").write_text(text.replace(old, new, 1))
    with pytest.raises(ConformError, match=words):
        Dataflow(tmp_path)
