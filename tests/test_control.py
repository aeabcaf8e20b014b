"""Each row of the table in docs/known-faults.md, on a scripted runtime."""

import itertools
import signal
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from conftest import ROOT
from harness._backends import make_backend
from harness._errors import ConformError
from harness._families.collective.case import Call, Case
from harness._judge.same import same_way
from harness._judge.verdict import Judgement, judge
from harness._known import control
from harness._known.decision import Decider
from harness._known.entries import load_known
from harness._known.faults import KnownFaults
from harness._known.naming import GlooOnCpu
from harness._settings import Options, Plan
from harness._trials.failure import Failure
from harness._worker.outcome import Outcome
from harness._worker.wire import pack

ENTRIES = {entry.id: entry for entry in load_known(ROOT / "cases" / "known.toml")}
STEPPED = ENTRIES["dist.all_reduce-eager-wrong-layout_stepped"]
ANY_VERDICT = STEPPED.model_copy(update={"verdicts": ["wrong", "error", "hang", "crash"], "error": ".", "fix": ""})
SELECTED, UNSELECTED = replace(STEPPED.witness, seed=1), Case((Call("dist.all_reduce"),))
SMALLER = Case((Call("dist.all_reduce", (1,)),))


def judged(subject, replies=None, **outcome):
    plain = {"status": "returned", "error": None, "graphs": [1], "rounds": [], "fired": {}}
    return judge(
        subject.expected, Outcome({r: plain | own for r, own in (replies or {}).items()}, **outcome), needs_graph=False
    )


def off_by(amount):
    def run(subject):
        def values(rank):
            wanted = subject.expected.at(rank, 0).items()
            return {name: pack(each.value + amount * (name == "x"), "float32", ()) for name, each in wanted}

        return judged(subject, {rank: {"rounds": [values(rank)]} for rank in (0, 1)})

    return run


def raises(message, origin="RuntimeError in all_reduce", worded_by=""):
    error = {"type": "RuntimeError", "message": message, "where": "", "origin": origin, "worded_by": worded_by}
    reply = {"status": "raised", "error": error | {"from_tracing": False}}
    return lambda subject: judged(subject, {0: reply, 1: reply})


def dies(of):
    return lambda subject: judged(subject, deaths={0: -of})


def waits(rank, line):
    return lambda subject: judged(subject, stuck=[rank], logs={rank: f'Waiting at:\n  File "case.py", line {line}'})


def in_turn(*runs):
    turns = itertools.cycle(runs)
    return lambda subject: next(turns)(subject)


def garbage():
    amounts = itertools.count(100)
    return lambda subject: off_by(next(amounts))(subject)


def with_fix(fixed, plain):
    return lambda subject: (fixed if subject.patch.fixes else plain)(subject)


def lacks(subject):
    return Judgement("unsupported", "this torch has no dist.all_reduce")


def cannot_tell(subject):
    return Judgement("unknown", "no stable outcome")


def cannot_be_had(subject):
    raise ConformError("no network")


RIGHT, WRONG, REFUSES = off_by(0), off_by(1), raises("Tensors must be contiguous")
SLOW = off_by(0)  # right, but only if it is waited for in full


class Scripted:
    def __init__(self, behaviour, fixes=()):
        self.behaviour, self.trials = behaviour, 0
        self.pool = SimpleNamespace(applied_fixes=lambda: list(fixes), refresh=lambda: None)
        self.options, self.backend = SimpleNamespace(existing=[]), make_backend("cpu", None)
        self.backend.modes = ["eager"]

    def trial(self, subject, mode, rigour="sure"):
        self.trials += 1
        return (waits(0, 7) if self.behaviour is SLOW and rigour != "sure" else self.behaviour)(subject)

    def repeat(self, subject, mode, tries, rigour="sure"):
        return self.trial(subject, mode)

    def cannot_run(self, subject):
        return ""


@pytest.fixture
def decide(family, tmp_path, monkeypatch):
    monkeypatch.setenv("CONFORM_CACHE", str(tmp_path))
    monkeypatch.setattr(control, "control_plan", lambda plan, build: plan)

    def run(ours, theirs, case=SELECTED, entry=ANY_VERDICT, baseline=None, stock=False, fixes=(), config=None):
        facts = {"torch": "2.13.0+cpu", "stock": stock, "torch_fingerprint": "f", "label": "", "variables": {}}
        options, families = Options(fix=bool(fixes), config=config), {family.name: family}
        plan = Plan(options, "", "cpu", "gloo", [2], ["eager"], 0, 1, None, None, 1, 1, "", None, None, facts, [], 0)
        plan, tested, other = replace(plan, baseline=baseline), Scripted(ours, fixes), Scripted(theirs)
        monkeypatch.setattr(control.Control, "executor", other)
        known = KnownFaults(plan, tested, families, [entry])
        decider = Decider(plan, tested, families, known, None, GlooOnCpu(plan, families, [entry], None))
        subject = family.subject(case)
        failure, smaller = Failure(subject, "eager", ours(subject)), family.subject(SMALLER)
        decision = (decider.decide if failure.judgement.is_fault else decider.decide_refusal)(failure)
        run.replays, run.uncovers = (
            other.trials,
            decision and decider.uncovers(decision, lambda _, theirs: replace(theirs, subject=smaller)),
        )
        return decision and decision.state + ", masked" * decision.masked

    return run


BASELINE, NO_ENTRY = {"baseline": "2.12.1"}, {"case": UNSELECTED}
UNRELEASED = {"entry": ANY_VERDICT.model_copy(update={"seen_on": []})}
FIXABLE = {"entry": ANY_VERDICT.model_copy(update={"fix": "gloo_strides"})}
ACCEPTED_REFUSAL = {"entry": UNRELEASED["entry"].model_copy(update={"verdicts": ["unsupported"]})}
TABLE = {
    "is right": (WRONG, RIGHT, {}, "new"),
    "has other wrong values": (WRONG, off_by(2), {}, "new"),
    "raises where this build crashes": (dies(signal.SIGABRT), raises("no"), {}, "new"),
    "raises where this build hangs": (waits(0, 7), raises("no"), {}, "new"),
    "is wrong where this build raises by accident": (raises("no"), WRONG, {}, "new"),
    "fails alike, and an entry describes it": (WRONG, WRONG, {}, "known"),
    "the same, with a baseline": (WRONG, WRONG, BASELINE, "known"),
    "fails alike, and no entry describes it": (WRONG, WRONG, NO_ENTRY | BASELINE, "old"),
    "is right, and no entry describes it": (WRONG, RIGHT, NO_ENTRY | BASELINE, "new"),
    "is wrong where this build refuses": (REFUSES, WRONG, {}, "known, masked"),
    "crashes where this build refuses": (REFUSES, dies(signal.SIGSEGV), {"entry": STEPPED} | BASELINE, "old, masked"),
    "the same, with no baseline": (
        REFUSES,
        dies(signal.SIGSEGV),
        {"entry": STEPPED.model_copy(update={"fix": ""})},
        "new, masked",
    ),
    "runs what this build refuses": (REFUSES, RIGHT, {}, "new"),
    "runs what this build refuses, as an entry accepts": (REFUSES, RIGHT, ACCEPTED_REFUSAL, "known, masked"),
    "runs what this build lacks": (lacks, RIGHT, {}, "new"),
    "refuses too": (REFUSES, REFUSES, {}, None),
    "has values that do not repeat": (WRONG, garbage(), {}, "known, masked"),
    "the same, with no entry": (WRONG, garbage(), NO_ENTRY | BASELINE, "old, masked"),
    "repeats, though this build does not": (garbage(), WRONG, {}, "new"),
    "cannot run the case": (WRONG, lacks, {}, "new"),
    "is not asked": (WRONG, cannot_be_had, NO_ENTRY, "new"),
    "cannot tell": (WRONG, cannot_tell, {}, "unknown"),
    "cannot be had": (WRONG, cannot_be_had, {}, "unknown"),
    "cannot be had for a refusal": (REFUSES, cannot_be_had, {}, "unknown"),
    "is this stock release": (WRONG, cannot_be_had, {"stock": True}, "known"),
    "is this stock release, as the baseline": (
        WRONG,
        cannot_be_had,
        NO_ENTRY | {"stock": True, "baseline": "2.13.0"},
        "old",
    ),
    "is not this stock release": (WRONG, RIGHT, {"stock": True} | BASELINE, "new"),
    "is none": (WRONG, cannot_be_had, {"baseline": "none"}, "known, masked"),
    "is none, for an error": (raises("no"), cannot_be_had, {"baseline": "none"}, "known"),
    "is none, with no entry": (WRONG, cannot_be_had, NO_ENTRY | {"baseline": "none"}, "new"),
    "is none, and only a fix speaks for a crash": (
        with_fix(RIGHT, dies(6)),
        RIGHT,
        {"entry": STEPPED, "baseline": "none"},
        "new",
    ),
    "is no release that the entry lists": (WRONG, RIGHT, UNRELEASED | BASELINE, "known, masked"),
    "has a fault that an applied fix claims": (WRONG, WRONG, FIXABLE | BASELINE | {"fixes": ["gloo_strides"]}, "new"),
    "has a known fault behind a fix": (WRONG, with_fix(WRONG, raises("no")), {"fixes": ["other"]}, "known"),
    "has an unlisted one behind a fix": (
        WRONG,
        with_fix(WRONG, raises("no")),
        NO_ENTRY | BASELINE | {"fixes": ["other"]},
        "new",
    ),
    "differs only beneath a known error": (
        with_fix(WRONG, raises("no")),
        with_fix(RIGHT, raises("no")),
        FIXABLE,
        "new",
    ),
    "cannot tell beneath it": (with_fix(WRONG, raises("no")), with_fix(cannot_tell, raises("no")), FIXABLE, "unknown"),
    "only stalls where this build hangs": (waits(0, 7), SLOW, {}, "new"),
    "agrees beneath it too": (with_fix(WRONG, raises("no")), with_fix(WRONG, raises("no")), FIXABLE, "known"),
    "has the same rare race": (in_turn(WRONG, *[RIGHT] * 4), in_turn(*[RIGHT] * 12, WRONG), {}, "known"),
    "has no such race": (in_turn(WRONG, *[RIGHT] * 4), RIGHT, {}, "new"),
}


@pytest.mark.parametrize("name", TABLE)
def test_the_control(decide, name):
    ours, theirs, settings, state = TABLE[name]
    assert decide(ours, theirs, **settings) == state


def test_what_a_users_option_brings_on_is_no_known_fault(decide):
    def only_with_it(subject):
        return (RIGHT if subject.patch.unset else WRONG)(subject)

    config = {"config": ["torch._inductor.config.dce=True"]}
    assert [decide(ours, WRONG, **config) for ours in (WRONG, only_with_it)] == ["known", "new"]


def test_an_answer_is_kept_for_that_failure_alone(decide):
    assert (decide(WRONG, WRONG), decide.replays) == ("known", 1)
    assert (decide(WRONG, cannot_be_had), decide.replays) == ("known", 0)
    assert decide(off_by(2), WRONG) == "new"


@pytest.mark.parametrize("settings", [{}, NO_ENTRY | BASELINE])
@pytest.mark.parametrize("gone", [True, False])
def test_only_a_fault_that_this_build_no_longer_has_lets_a_case_shrink_into_an_old_one(decide, settings, gone):
    def ours(subject):
        return (RIGHT if gone and subject.case in (STEPPED.witness, SMALLER) else WRONG)(subject)

    assert (decide(ours, raises("no"), **settings), decide.uncovers) == ("new", gone)


@pytest.mark.parametrize(
    ("ours", "theirs", "same"),
    [
        (raises("size 3 in /a/b.py at 0x1f"), raises("size 12 in /c/d.py at 0xe0"), True),
        (raises("too long"), raises("too short"), False),
        (raises("no"), raises("no", "RuntimeError in broadcast"), False),
        (raises("no"), raises("no", "ValueError in all_reduce"), False),
        (raises("arg is empty", worded_by="3.11"), raises("argument is empty", worded_by="3.12"), True),
        (raises("arg is empty", worded_by="3.11"), raises("argument is empty", worded_by="3.11"), False),
        (dies(signal.SIGSEGV), dies(signal.SIGSEGV), True),
        (dies(signal.SIGSEGV), dies(signal.SIGABRT), False),
        (waits(0, 7), waits(0, 7), True),
        (waits(0, 7), waits(1, 7), False),
        (waits(0, 7), waits(0, 8), False),
    ],
)
def test_the_same_way(family, ours, theirs, same):
    subject = family.subject(UNSELECTED)
    assert same_way(ours(subject), theirs(subject), subject.expected) == same


@pytest.mark.parametrize(("reduction", "same"), [("sum", False), ("avg", True)])
def test_wrong_values_may_differ_only_by_the_cases_allowance(family, reduction, same):
    subject = family.subject(Case((Call("dist.all_reduce", options={"reduce": reduction}),)))
    ours, near, far = (off_by(amount)(subject) for amount in (1, 1 + 16 * torch.finfo().eps, 1.001))
    assert [same_way(ours, theirs, subject.expected) for theirs in (near, far)] == [same, False]
