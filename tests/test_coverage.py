"""A case covers a trait only if it could have shown a fault there."""

import gc
import re
from itertools import chain, islice
from types import SimpleNamespace

import pytest
import torch

from conftest import ROOT
from harness._backends.base import COMMON_DTYPES
from harness._families.base import Space
from harness._families.collective.case import Call, Case
from harness._judge.verdict import Judgement
from harness._report.build import build_report
from harness._search.costs import Costs
from harness._search.coverage import Coverage, counts
from harness._search.draws import batch, stream
from harness._search.refusals import Refusals
from harness._search.scheduler import _Search
from harness._store import writer
from harness._store.reader import StoredRun
from harness._store.records import Note, Reach, Run

OP, MODE, PASS = "dist.reduce_scatter_tensor", "aot_eager", Judgement("pass")


def with_max(family, shape=(2,), **options):
    return family.subject(Case((Call(OP, shape, {"reduce": "max", **options}),)))


def covered(subject, mode, judgement):
    coverage = Coverage(OP)
    coverage.offer(subject, Space(OP, 2, ["float32"]))
    coverage.record(subject, mode, judgement)
    return coverage.reach().covered.get(MODE, [])


def test_a_plain_pass_counts_and_covers(family):
    assert counts(with_max(family), MODE, PASS)
    assert covered(with_max(family), MODE, PASS) == ["dtype=float32", "ndim=1", "reduce=max"]


@pytest.mark.parametrize(
    ("shape", "options", "own"),
    [
        ((0, 2), {}, "empty"),
        ((2,), {"invalid": "dtype"}, "invalid=dtype"),
        ((2,), {"group": "last"}, "group=last"),
        ((2,), {"before_graph": "yes"}, "before_graph=yes"),
    ],
)
def test_a_case_in_which_no_compiled_call_moves_data_covers_only_the_cause(family, shape, options, own):
    subject = with_max(family, shape, **options)
    assert not counts(subject, MODE, PASS)
    assert covered(subject, MODE, PASS) == [own]


@pytest.mark.parametrize("verdict", ["unsupported", "unknown", "graph-break", "error", "hang"])
def test_a_case_whose_compiled_values_were_not_compared_covers_nothing(family, verdict):
    assert not counts(with_max(family), MODE, Judgement(verdict))
    assert covered(with_max(family), MODE, Judgement(verdict)) == []


def test_eager_and_an_earlier_call_cover_nothing_compiled(family):
    assert covered(with_max(family), "eager", PASS) == []
    assert "reduce=max" not in covered(family.subject(Case((Call(OP, (2,), {"reduce": "max"}), Call(OP)))), MODE, PASS)


def test_an_ordinary_trait_is_worth_more_than_a_rare_one_until_it_has_run(family):
    plain, rare = with_max(family), family.subject(Case((Call(OP, (2,), {"explicit_group": "yes"}),)))
    coverage = Coverage(OP)
    coverage.offer(plain, Space(OP, 2, ["float32"]))

    def best():
        return max((rare, plain), key=lambda s: coverage.gain(s.covers, MODE, coverage.wanted(MODE), doomed=False))

    assert best() is plain
    coverage.record(plain, MODE, PASS)
    assert best() is rare


def test_a_slow_trait_costs_more_in_its_own_mode():
    costs = Costs()
    costs.record({"slow"}, 1, "inductor", 9.0)
    costs.record({"quick"}, 2, "inductor", 2.0)
    assert [costs.estimate({trait}, 1, "inductor") for trait in ("slow", "unseen", "quick")] == [7.0, 5.0, 3.0]
    assert costs.estimate({"slow"}, 1, MODE) == costs.estimate({"quick"}, 1, MODE)


def test_the_report_lists_what_no_item_has_compiled(tmp_path):
    run = Run(seed=0, status="complete", environment={"torch": "2", "device": "cpu", "backend": "gloo"})
    (tmp_path / "run.json").write_text(run.model_dump_json())
    for mode, done, obstacles in ((MODE, "a", {"b": "stale", "<c>": "error in eager"}), ("inductor", "b", {})):
        reach = Reach(op=OP, goals=["a", "b", "<c>", "d"], covered={mode: [done]}, obstacles=obstacles)
        writer.append(tmp_path, writer.NOTES, Note(kind="coverage", data=reach))
    build_report(StoredRun.open(tmp_path))
    page = (tmp_path / "report.html").read_text()
    assert "2 of 4 traits have run compiled" in page
    assert "<td>&lt;c&gt; (error in eager), d</td>" in page


def test_the_manual_lists_every_option_and_value(family):
    rows = [line for line in (ROOT / "docs" / "case-options.md").read_text().splitlines() if line.startswith("| `")]
    listed = {}
    for names, rest in (row[1:].split("|", 1) for row in rows):
        for name in re.findall(r"`(\w+)`", names):
            listed[name] = listed.get(name, "") + rest
    spaces = (Space(op, 3, COMMON_DTYPES, ["funcol.all_reduce"]) for op in family.targets)
    goals = {goal for each in spaces for s in islice(stream(family.cases(each), each.op), 10) for goal in s.goals}
    options = [goal.split("=") for goal in goals if "=" in goal and not goal.startswith("ndim=")]
    assert {name for name, _ in options} <= set(listed)
    spelled = [(n, v) for n, v in options if v not in ("yes", "positive", "negative") and n != "name"]
    assert len(spelled) > 50
    assert [(n, v) for n, v in spelled if f"`{v}`" not in listed[n] and " as for " not in listed[n]] == []


def test_items_with_one_compile_each_aim_at_different_things(family):
    def aims(op):
        coverage = Coverage(op, scarce=["inductor"])
        coverage.offer(with_max(family), Space(op, 2, COMMON_DTYPES))
        assert set(coverage.wanted("inductor")) < set(coverage.wanted(MODE))
        return frozenset(coverage.wanted("inductor"))

    assert len({aims(op) for op in family.targets}) == len(family.targets)


def test_under_a_budget_each_kind_of_invalid_call_is_compiled(family):
    plan = SimpleNamespace(budget=60, seed=0, modes=["eager", "aot_eager"], world_sizes=[2])
    refusals = Refusals(family.targets, lambda traits: [])
    foresight = SimpleNamespace(refusals=lambda _: refusals, obstacle=lambda *_: "")
    space = Space("dist.all_gather_into_tensor", 2, COMMON_DTYPES)
    search, compiled = _Search(plan, family, space, Coverage(space.op), foresight, Costs()), []
    steps = [search.screen() for _ in range(100)] + [search.compile("aot_eager", False) for _ in range(12)]
    for turn in chain(*steps):
        turn.judgement, turn.seconds = Judgement("pass"), 1.0
        compiled += [turn.subject.case.calls[-1].options.get("invalid", "")] * (turn.mode != "eager")
    assert sorted(filter(None, compiled)) == ["dtype", "extra_dim", "longer"]


def test_drawn_cases_leave_no_tensor_to_the_garbage_collector(family):
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        assert batch(family.cases(Space("dist.all_gather", 3, COMMON_DTYPES)), "0", set())
        gc.collect()
        assert not any(type(each) is torch.Tensor for each in gc.garbage)
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
