"""From a recorded outcome to a verdict. Nothing here passes by default."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field

from harness._judge.compare import Mismatch, compare
from harness._modes import Verdict
from harness._render.program import Program, Refusal, Role
from harness._run.outcome import Outcome
from harness._worker.wire import PEER_GONE, Raised, Reply

_MACHINE_TROUBLE = re.compile(
    r"No space left|[Oo]ut of memory|MemoryError|Too many open files|Cannot allocate|Autograd-and-Fork"
    r"|No such file or directory: .*/compile/[0-9a-f]{16}/"  # another run pruned the cache under this one
)
_ABSURD_ALLOCATION = re.compile(r"tried to allocate \d{11,} bytes")  # no case needs 10 GB
_FAULTS = ("wrong", "error", "accepted", "hang", "crash")


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    message: str = ""
    detail: str = ""  # the text that patterns are matched against
    where: str = ""
    mismatches: Sequence[Mismatch] = ()
    partly_eager: bool = False  # some of it ran outside a graph, where eager's faults show too
    broke_graph: bool = False  # it ran with fullgraph=False
    claimed: bool = False  # a graph break in something that Dynamo claims to trace
    outcome: Outcome = field(default_factory=Outcome)

    @property
    def is_fault(self) -> bool:
        return self.verdict in _FAULTS or self.claimed

    @property
    def symptoms(self) -> set[Role]:
        """What kinds of value are wrong. A gradient computed from a wrong result is no symptom of its own."""
        roles = {mismatch.role for mismatch in self.mismatches}
        return roles - {"gradient"} if "result" in roles else roles

    @property
    def signature(self) -> str:
        """The longest stretch of an error's message that has no sizes or ranks in it."""
        if self.verdict not in ("error", "graph-break"):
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


def judge(program: Program, outcome: Outcome, refusals: Sequence[Refusal], *, needs_graph: bool) -> Judgement:
    replies: dict[int, Reply] = dict(sorted(outcome.replies.items()))
    if outcome.deaths:
        return _death(outcome)
    for reply in replies.values():
        if reply["error"] and reply["status"] == "missing":
            return Judgement("unsupported", reply["error"]["message"], outcome=outcome)
        if reply["error"] and reply["status"] == "oversized":
            # No drawn case expects that much.
            return Judgement("wrong" if program.case else "unknown", reply["error"]["message"], outcome=outcome)
        if reply["error"] and reply["status"] == "setup":
            return Judgement(
                "unknown", f"the arguments could not be built: {headline(reply['error'])}", outcome=outcome
            )
    if error := first_error(outcome):
        return judge_error(program, error, refusals, outcome)
    if outcome.stuck:
        message = f"no answer within {outcome.waited:g} s from rank {', '.join(map(str, outcome.stuck))}"
        return Judgement("hang", message, message, outcome=outcome)
    if len(replies) != program.world_size or any(len(r["calls"]) < len(program.expected[0]) for r in replies.values()):
        return Judgement("unknown", "some ranks or calls did not run", outcome=outcome)
    if program.must_reject:
        message = f"{program.must_reject} was accepted"
        return Judgement("accepted", message, message, outcome=outcome)
    found = [
        mismatch
        for rank, reply in replies.items()
        for at, seen in enumerate(reply["calls"])
        for mismatch in compare(rank, at, seen, program.expected[rank][at % len(program.expected[rank])])
    ]
    found = [mismatch for mismatch in found if not (program.open_ended and mismatch.name.endswith(".grad"))]
    # Wrong values matter more than the metadata or return value that may come with them.
    found = [mismatch for mismatch in found if mismatch.role not in ("metadata", "return")] or found
    if found:
        return Judgement("wrong", str(found[0]), str(found[0]), mismatches=found, outcome=outcome)
    exempt = program.eager_ranks | program.idle_ranks
    if needs_graph and not all(all(reply["graphs"]) for rank, reply in replies.items() if rank not in exempt):
        return Judgement("unknown", "the result is right, but no compiled graph ran", outcome=outcome)
    return Judgement("pass", outcome=outcome)


def first_error(outcome: Outcome) -> Raised | None:
    errors = [reply["error"] for _, reply in sorted(outcome.replies.items()) if reply["status"] == "raised"]
    return min(errors, key=lambda error: bool(PEER_GONE.search(error["message"])), default=None)


def judge_error(program: Program, error: Raised, refusals: Sequence[Refusal], outcome: Outcome) -> Judgement:
    message, detail = headline(error), f"{error['type']}: {error['message']}"
    if _MACHINE_TROUBLE.search(detail) and not _ABSURD_ALLOCATION.search(detail):
        return Judgement("unknown", message, outcome=outcome)
    for refusal in refusals:
        if re.search(refusal.pattern, detail):
            return Judgement("unsupported", refusal.reason, detail, outcome=outcome)
    if program.must_reject:
        return Judgement("pass", f"rejected: {message}", outcome=outcome)
    return Judgement("error", message, detail, error["where"], outcome=outcome)


def headline(error: Raised) -> str:
    """One line with the root cause, out of the pages that Dynamo wraps around it."""
    text = error["message"].strip()
    if inner := re.search(r"(?:: got |raised exception )(\w+)\(\[?(.*)", text):
        return f"{inner[1]}: {inner[2].rstrip(')]').strip(chr(34) + chr(39))}"[:400]
    lines = [line.strip() for line in text.splitlines() if line.strip()] or [""]
    if lines[0].endswith("raised:") and len(lines) > 1:
        return lines[1][:400]
    context = re.search(r"Developer debug context: (.+)", text) if error["from_tracing"] else None
    return f"{error['type']}: {lines[0]}{f' ({context[1]})' if context else ''}"[:400]


def _death(outcome: Outcome) -> Judgement:
    rank, code = min(outcome.deaths.items(), key=lambda death: (death[1] is None, death[0]))
    how = f"was killed by {signal.Signals(-code).name}" if code and code < 0 else f"exited with code {code}"
    reason = re.search(r"what\(\):\s*(.+)", outcome.logs.get(rank, ""))
    message = f"rank {rank} {how}" + (f": {reason[1][:300]}" if reason else "")
    return Judgement("crash", message, f"{message}\n{outcome.logs.get(rank, '')}", outcome=outcome)
