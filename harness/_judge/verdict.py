"""From a recorded outcome to a verdict. Nothing here passes by default."""

import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from harness._judge.compare import Mismatch, compare
from harness._judge.distributed import with_wholes
from harness._judge.errors import first_error, full_text, headline, is_broken_code, is_deliberate, raised
from harness._judge.order import out_of_step
from harness._judge.reference import is_result
from harness._modes import CUDA_GRAPHS, Verdict
from harness._program.forms import Expectation
from harness._program.graph import Role
from harness._program.nodes import Refusal
from harness._training.measures import Measures
from harness._worker.outcome import Outcome
from harness._worker.wire import PEER_GONE, Raised, Reply

_MACHINE_TROUBLE = re.compile(
    r"No space left|[Oo]ut of memory|MemoryError|Too many open files|Cannot allocate|Autograd-and-Fork"
    r"|No such file or directory: .*/compile/[0-9a-f]{16}/"  # another run pruned the cache under this one
)
_ABSURD_ALLOCATION = re.compile(r"tried to allocate \d{11,} bytes")  # no case needs 10 GB. Other devices ask the CPU
_FAULTS = ("wrong", "error", "accepted", "hang", "crash")


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    message: str = ""
    detail: str = ""  # the text that patterns are matched against
    where: str = ""
    mismatches: Sequence[Mismatch] = ()
    reason: str = ""  # why a refusal is allowed
    tried: bool = True  # False if the harness, not torch, could not take the case
    hangs: int = 0  # on earlier attempts
    partly_eager: bool = False  # some of it ran outside a graph, where eager's faults show too
    broke_graph: bool = False  # it ran with fullgraph=False
    claimed: bool = False  # a graph break in something that Dynamo claims to trace
    outcome: Outcome = field(default_factory=Outcome)
    measures: Measures | None = None  # of training steps

    @property
    def is_fault(self) -> bool:
        return self.verdict in _FAULTS or self.claimed

    @property
    def is_right(self) -> bool:
        return self.verdict in ("pass", "graph-break") and not self.claimed

    @property
    def symptoms(self) -> set[Role]:
        """What kinds of value are wrong. A gradient computed from a wrong result is no symptom of its own."""
        roles = {mismatch.role for mismatch in self.mismatches}
        return roles - {"gradient"} if "result" in roles else roles

    def says(self, pattern: str) -> bool:
        """Whether the pattern finds its message, or the type and function of its innermost exception."""
        error = first_error(self.outcome)
        return any(
            re.search(pattern, text) for text in (self.detail or self.message, *([error["origin"]] if error else ()))
        )

    @property
    def signature(self) -> str:
        """The longest stretch of an error's message that has no sizes or ranks in it."""
        if self.verdict not in ("error", "graph-break", "unsupported"):
            return ""
        cause = re.sub(r"^\w+: ", "", self.message)
        return max(re.split(r"[\d\[\](){}'\"\\\n]+", cause), key=len).strip(" ,:.")[:70]

    def resembles(self, other: "Judgement") -> bool:
        """Whether both could be one fault."""
        if self.verdict != other.verdict or not other.is_fault:
            return False
        if self.verdict == "accepted":  # each missing check is its own fault
            return self.message == other.message
        return self.signature == other.signature or (bool(self.where) and self.where == other.where)


def judge(expected: Expectation, outcome: Outcome, *, needs_graph: bool) -> Judgement:
    replies: dict[int, Reply] = dict(sorted(outcome.replies.items()))
    if outcome.deaths:
        return _death(outcome)
    for reply in replies.values():
        if reply["error"] and reply["status"] == "missing":
            message = reply["error"]["message"]
            return Judgement("unsupported", message, reason=message, outcome=outcome)
        if reply["error"] and reply["status"] in ("oversized", "uncompiled"):
            too_much = expected.from_oracle and reply["status"] == "oversized"  # no drawn case expects that much
            return Judgement("wrong" if too_much else "unknown", reply["error"]["message"], outcome=outcome)
        if reply["error"] and reply["status"] == "setup":
            return Judgement(
                "unknown", f"the arguments could not be built: {headline(reply['error'])}", outcome=outcome
            )
    if expected.must_reject:
        return _rejection(expected, outcome)
    if errors := list(raised(outcome).values()):
        causes = [error for error in errors if not PEER_GONE.search(error["message"])] or errors
        # One rank's refusal does not excuse another's error.
        return min(
            (judge_error(e, expected.refusals, outcome) for e in causes), key=lambda j: j.verdict == "unsupported"
        )
    if outcome.stuck:
        return _hang(outcome, outcome.stuck)
    if len(replies) != len(expected.values) or any(
        len(r["rounds"]) < len(expected.values[0]) for r in replies.values()
    ):
        return Judgement("unknown", "some ranks or rounds did not run", outcome=outcome)
    all_graphs_ran = all(all(reply["graphs"]) for rank, reply in replies.items() if rank not in expected.uncompiled)
    parting = out_of_step(outcome.issued) if expected.in_step else ""
    outcome = with_wholes(outcome) if expected.sharded else outcome
    if (found := _mismatches(expected, outcome.replies)) and expected.measured:
        doubted, found = found, _mismatches(expected.in_full, outcome.replies)
        if not found and any(expected.in_full.at(m.rank, m.round)[m.name] is None for m in doubted):
            reason = "rounding decides its result"
            return Judgement("unsupported", reason, reason=reason, tried=False, outcome=outcome)
    if found:
        message = str(found[0]) + f"; {parting}" * bool(parting)
        return Judgement("wrong", message, message, mismatches=found, partly_eager=not all_graphs_ran, outcome=outcome)
    if parting:
        message = f"the values are right, but {parting}"
        return Judgement("wrong", message, message, outcome=outcome)
    if expected.in_step and (unrecorded := outcome.unrecorded):
        return Judgement(
            "unknown", f"the values are right, but their order is unchecked: {unrecorded}", outcome=outcome
        )
    if needs_graph and not all_graphs_ran:
        # A drawn program that breaks its graph on purpose lets Dynamo give up on all of it in silence.
        if expected.from_oracle and (why := max(reply["gave_up"] for reply in replies.values())):
            claimed = not any(re.search(refusal.pattern, why) for refusal in expected.refusals)
            return Judgement("graph-break", why.partition("\n")[0], why, claimed=claimed, outcome=outcome)
        return Judgement("unknown", "the result is right, but no compiled graph ran", outcome=outcome)
    return Judgement("pass", outcome=outcome)


def as_reported(expected: Expectation, mode: str, judgement: Judgement) -> Judgement:
    """Right values are enough for a cure, but pass for CUDA graphs only if every compiled rank replayed one."""
    if mode != CUDA_GRAPHS or judgement.verdict != "pass" or expected.must_reject:
        return judgement
    if all(reply["replays"] for rank, reply in judgement.outcome.replies.items() if rank not in expected.uncompiled):
        return judgement
    reason = "Inductor ran it without a CUDA graph, as it does when inputs are mutated"
    return Judgement("unsupported", reason, reason=reason, tried=False, outcome=judgement.outcome)


def undecided(judgement: Judgement, why: str) -> Judgement:
    """A failure or a refusal of which nobody can say whether it is new."""
    return Judgement(
        "unknown", f"{why}. Here it is `{judgement.verdict}`: {judgement.message}", outcome=judgement.outcome
    )


def judge_error(error: Raised, refusals: Sequence[Refusal], outcome: Outcome) -> Judgement:
    message, detail = headline(error), full_text(error)
    if _MACHINE_TROUBLE.search(detail) and not _ABSURD_ALLOCATION.search(detail):
        return Judgement("unknown", message, outcome=outcome)
    for refusal in refusals if not is_broken_code(error) else ():
        if re.search(refusal.pattern, detail):
            return Judgement("unsupported", message, detail, reason=refusal.reason, outcome=outcome)
    return as_error(error, outcome)


def as_error(error: Raised, outcome: Outcome) -> Judgement:
    return Judgement("error", headline(error), full_text(error), error["where"], outcome=outcome)


def _mismatches(expected: Expectation, replies: Mapping[int, Reply]) -> list[Mismatch]:
    """Those of the earliest call first: the later ones may only have passed its values on."""
    found = [
        mismatch
        for rank, reply in sorted(replies.items())
        for at, seen in enumerate(reply["rounds"])
        for mismatch in compare(rank, at, seen, expected.at(rank, at))
    ]
    if expected.open_ended:
        found = [m for m in found if is_result(m.name) or m.name in expected.at(m.rank, 0)]
    # Wrong values matter more than the metadata or return value that may come with them.
    found = [mismatch for mismatch in found if mismatch.role not in ("metadata", "return")] or found
    if len(expected.ops) > 1:
        found = [replace(m, maker=f"call {m.makers[0] + 1} ({expected.ops[m.makers[0]]})") for m in found]
    return sorted(found, key=lambda mismatch: (mismatch.role == "gradient", mismatch.makers[0]))


def _rejection(expected: Expectation, outcome: Outcome) -> Judgement:
    """Every rank that has the invalid argument must raise, and on purpose."""
    errors = {rank: error for rank, error in raised(outcome).items() if rank in expected.rejecting}
    judged = {rank: judge_error(error, expected.refusals, outcome) for rank, error in errors.items()}
    if accepting := [rank for rank in expected.rejecting if rank in outcome.replies and rank not in errors]:
        message = f"{expected.must_reject} was accepted" + (f" on {_ranks(accepting)}" if errors else "")
        return Judgement("accepted", message, message, outcome=outcome)
    for rank, error in errors.items():
        # A user's program is held to eager, however that raises.
        accident = judged[rank].verdict == "error" and expected.from_oracle and not is_deliberate(error)
        if accident or judged[rank].verdict == "unknown":
            return judged[rank]
    if stuck := [rank for rank in expected.rejecting if rank in outcome.stuck]:
        return _hang(outcome, stuck)
    if not errors or len(errors) < len(expected.rejecting):
        return Judgement("unknown", "some ranks or rounds did not run", outcome=outcome)
    refused = next((judgement for judgement in judged.values() if judgement.verdict == "unsupported"), None)
    return refused or Judgement("pass", f"rejected: {next(iter(judged.values())).message}", outcome=outcome)


def _ranks(ranks: Sequence[int]) -> str:
    return f"rank {', '.join(map(str, ranks))}"


def _hang(outcome: Outcome, stuck: Sequence[int]) -> Judgement:
    message = f"no answer within {outcome.waited:g} s from {_ranks(stuck)}"
    message += f": {parting}" if (parting := out_of_step(outcome.issued)) else ""
    return Judgement("hang", message, message, outcome=outcome)


def _death(outcome: Outcome) -> Judgement:
    rank, code = min(outcome.deaths.items(), key=lambda death: (death[1] is None, death[0]))
    how = f"was killed by {signal.Signals(-code).name}" if code and code < 0 else f"exited with code {code}"
    reason = re.search(r"what\(\):\s*(.+)", outcome.logs.get(rank, ""))
    message = f"rank {rank} {how}" + (f": {reason[1][:300]}" if reason else "")
    return Judgement("crash", message, f"{message}\n{outcome.logs.get(rank, '')}", outcome=outcome)
