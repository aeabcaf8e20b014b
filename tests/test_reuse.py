"""Cases that share a compiled graph."""

from itertools import islice

import pytest

from conftest import conform, run_script, stored_run
from harness._families.collective.case import Call, Case

# The graph keeps the first length that it saw, as one with a missing guard would.
STALE = """
import torch
from torch._dynamo.output_graph import OutputGraph

compile_graph = OutputGraph.call_user_compiler

def stale(*arguments, **keywords):
    graph, lengths = compile_graph(*arguments, **keywords), []

    def run(*inputs):
        results = graph(*inputs)
        lengths.append(len(results[0]))
        return [result * (lengths[0] == lengths[-1]) for result in results]

    return run

OutputGraph.call_user_compiler = stale
"""


def dynamic_subject(family, shape):
    return family.subject(Case((Call("funcol.all_reduce", shape),), options={"dynamic": "dynamic"}))


def test_variants_are_distinct_and_keep_what_a_dynamic_graph_assumes(family):
    first = dynamic_subject(family, (3, 1, 3, 4))
    shapes = [subject.case.calls[0].shape for subject in islice(family.variants(first, resize=True), 20)]
    assert len(set(shapes)) == 20
    assert all(a == c != d and b == 1 and min(a, d) > 1 for a, b, c, d in shapes)


@pytest.mark.slow
def test_a_fault_that_needs_the_earlier_case_gets_a_repro_with_both(family, tmp_path):
    (tmp_path / "stale.py").write_text(STALE)
    source = stored_run(tmp_path / "cases", [(dynamic_subject(family, (n,)).case, "aot_eager") for n in (3, 5)])
    first, second = (source / "results.jsonl").read_text().splitlines(keepends=True)
    (source / "results.jsonl").write_text(first + second.replace('"reused":""', '"reused":"shapes"'))
    flags = ["--cases-from", source, "--modes", "aot_eager", "--preload", tmp_path / "stale.py"]
    done = conform("run", *flags, out=tmp_path / "run")
    (finding,) = done.new.values()
    assert finding["spec"]["options"]["compiled_for"] == "3"
    assert finding["hit_rate"] == 1
    assert "expected tensor" in run_script(done.folder / finding["repro"]).stderr
