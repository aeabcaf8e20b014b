"""What a repro reads like. The tests of each family run theirs, with the fault and without."""

import ast
from math import inf, nan

import pytest
import torch
from test_pinned import pinned

from conftest import dtensor_case
from harness._backends import make_backend
from harness._families.collective.case import Call, Case
from harness._judge.compare import Mismatch
from harness._judge.verdict import Judgement
from harness._modes import compile_arguments
from harness._program import prelude
from harness._program.forms import Expected
from harness._triage.identity import title
from harness._triage.repro import repro_script
from harness._triage.repro_parts import free_names
from harness._triage.repro_values import comparison, with_plain_tensors
from harness._triage.triggers import triggers
from harness._trials.failure import Failure


def script(subject, mode="aot_eager", **patches):
    arguments = compile_arguments(mode, "static", True, "2.13.0")
    common = {"title": "A fault", "arguments": arguments, "tries": 1, "patches": patches}
    return repro_script(subject.source, subject.expected, mode, make_backend("cpu", None), **common)


@pytest.fixture(scope="module")
def subjects(family):
    return [family.subject(family.load(each["spec"])) for each in pinned()[::4]]


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("dist.all_reduce", {"layout": "stepped"}),
        ("dist.all_gather_into_tensor", {"form": "stack"}),
        ("funcol.broadcast", {}),
    ],
)
def test_a_simple_fault_shows_its_program_first_in_under_40_lines(family, op, options):
    text = script(family.subject(Case((Call(op, (2,), options),), 2, "float32")))
    functions = [node.name for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)]
    assert functions == ["program", "each_round", "observe", "check", "main"]
    assert len(text.splitlines()) < 40, text


def test_a_repro_has_what_it_uses_and_nothing_else(subjects):
    for subject in subjects:
        text = script(subject, conform_preload="mesh(), subgroup(), time.sleep()")
        tree = ast.parse(text)
        assert free_names(text) <= {*__builtins__, "__name__"}, text
        read = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        assert {node.name for node in tree.body if isinstance(node, ast.FunctionDef)} <= read, text


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("device", ["cpu", "cuda", "xla", "tpu"])
def test_every_form_of_repro_defines_its_names(device, ordered, subjects, dtensors):
    for subject in (*subjects[::10], dtensors.subject(dtensor_case("x0.mean()", (3,), "S0"))):
        common = {"title": "", "arguments": None, "tries": 3, "patches": {}, "ordered": ordered}
        text = repro_script(subject.source, subject.expected, "eager", make_backend(device, None), **common)
        assert free_names(text) <= {*__builtins__, "__name__"}, text


def test_plain_tensors_have_the_memory_that_the_workers_had(subjects):
    def memory(text, rank):
        made = []
        for line in text.splitlines():
            if " = tensor(" in line or " = torch.tensor(" in line:
                scope = {
                    "tensor": prelude.tensor,
                    "torch": torch,
                    "inf": inf,
                    "nan": nan,
                    "device": "cpu",
                    "rank": rank,
                }
                t = eval(line.partition(" = ")[2], scope)
                stored = torch.empty(0, dtype=torch.uint8).set_(t.untyped_storage())
                made.append(
                    (t.dtype, t.shape, t.stride(), t.storage_offset(), t.requires_grad, stored.numpy().tobytes())
                )
        return made

    changed = 0
    for subject in subjects:
        text, size = subject.source.text, subject.world_size
        changed += (plain := with_plain_tensors(text, size)) != text
        assert all(memory(plain, rank) == memory(text, rank) for rank in range(size)), plain
    assert changed > len(subjects) / 3


@pytest.mark.parametrize(
    ("wanted", "options", "right", "wrong"),
    [
        ([1.0], {"signed": True}, [1.0], [nan]),
        ([0.0], {"signed": True}, [0.0], [-0.0]),
        ([0.0], {}, [-0.0], [1e-30]),
        ([nan], {}, [nan], [inf]),
        ([complex(1, 0)], {"signed": True}, [complex(1, 0)], [complex(1, -0.0)]),
        ([1.0], {"rtol": 0.1}, [1.05], [1.2]),
        ([2**60], {}, [2**60], [2**60 + 1]),
        ([True], {}, [True], torch.tensor([2], dtype=torch.uint8).view(torch.bool)),
    ],
)
def test_the_short_comparison_judges_as_the_harness_does(wanted, options, right, wrong):
    expected = Expected(torch.tensor(wanted), "result", **options)
    scope = {**vars(prelude), "wanted": expected.value, "tolerance": (expected.rtol, expected.atol)}
    verdicts = [eval(comparison([expected]), scope | {"actual": torch.as_tensor(each)}) for each in (right, wrong)]
    assert verdicts == [True, False]


def test_a_finding_says_in_words_what_sets_it_off(family):
    subject = family.subject(Case((Call("dist.all_reduce", (2,)),), 2, "float32", {"odd_eager": "yes"}))
    failure = Failure(subject, "aot_eager", Judgement("wrong", mismatches=[Mismatch(0, 0, "x", "result", "", "dtype")]))
    assert title(family, subject, "aot_eager", "wrong").endswith("when compiled with one rank left in eager")
    assert triggers(family.essence(subject.case), failure) == [
        "Rank 0 ran eager and rank 1 compiled.",
        "The dtype differs in a result, x, so its values were not compared.",
    ]
