"""The records in a run folder. Readers ignore keys they do not know, so later releases may add some."""

from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field

from harness._modes import Verdict

FORMAT = 2
Status = Literal["running", "complete", "interrupted", "failed"]
State = Literal["new", "old", "known", "fixed"]
STATES: tuple[State, ...] = get_args(State)


def _family_of(spec: dict[str, Any]) -> str:
    """For a record that does not name its family."""
    return "script" if "source" in spec else "collective"


class Error(BaseModel):
    """Of a training step, relative to the right value."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    layer: str  # a module; empty for the loss
    step: int
    output: bool = False  # of the module, as it was watched; or else its gradients and weights
    quantity: str  # the one of that layer which comes closest to its allowance, or is furthest past it
    error: float
    allowance: float


class Result(BaseModel):
    """A line of results.jsonl. A line of skipped.jsonl has the verdict that its known fault predicts."""

    case: str
    op: str
    mode: str
    dynamic: str
    world_size: int
    dtype: str
    verdict: Verdict
    seconds: float
    finding: str | None = None
    message: str = ""
    calls: int = 1  # its rounds
    reused: str = ""  # "shapes" or "data", if only these were new to a graph compiled for an earlier case
    reason: str = ""  # why the refusal in `message` is allowed
    tried: bool = True  # False if it is `unsupported` because the harness could not run it here
    hangs: int = 0  # on attempts before the one that gave the verdict
    family: str = ""
    collectives: int | None = None  # how many calls the program has, where the harness wrote it
    ops: list[str] = []  # that it calls, if there is more than `op`
    failed_op: str = ""  # the one of those that its finding is about
    compiled: bool | None = None  # it caused a compile of its own
    counts: bool | None = None  # it is valid and not empty, and its values were compared in this mode
    passes: list[str] = []  # of the compiler, that were on
    fired: list[str] = []  # those that changed its graph
    placed: list[str] = []  # the kinds of placement that a call on DTensors met
    breaks: list[str] = []  # of the graph, in a user's file
    errors: list[Error] = []
    asked: bool = True  # False if it ran only as a known fault's example, or for a carried finding
    masked: bool = False  # it cannot be told from an older fault, so it tested nothing
    fix: str = ""  # under which it ran, since without it the case meets a known hang or crash
    spec: dict[str, Any]

    def model_post_init(self, _: object) -> None:
        self.family = self.family or _family_of(self.spec)


class Column(BaseModel):
    label: str
    note: str = ""  # the dtype and shape, or why there are no values
    values: list[str] = []
    differs: list[bool] = []


class Evidence(BaseModel):
    """One tensor on one rank: the oracle's elements and each mode's, from element `start` on."""

    rank: int
    name: str
    start: int
    columns: list[Column]


class Rung(BaseModel):
    mode: str
    dynamic: str
    verdict: Verdict
    same_fault: bool


class Switch(BaseModel):
    """A pass or an option to blame: the verdict without it, and a graph before and after it ran."""

    name: str
    off: str  # as Python
    verdict_off: Verdict
    before: str = ""
    after: str = ""


class Finding(BaseModel):
    id: str = Field(pattern=r"^[\w.+-]+$")  # it names files, as `repro` does
    op: str
    verdict: Verdict
    modes: list[str]
    state: State
    title: str
    message: str
    repro: str = Field(pattern=r"^repro/[\w.+-]+$")
    case: str = ""
    spec: dict[str, Any] = {}
    world_size: int = 0
    program: str = ""
    triggers: list[str] = []  # sentences: what its case has, and what differs
    minimal: bool = True
    hit_rate: float = 1.0
    found_after: float = 0.0  # seconds into the run
    first_layer: str = ""
    where: list[str] = []  # the likeliest cause first
    account: list[str] = []  # for a user's file: what is off, or the ranks' collectives side by side
    whose: str = ""  # fault it is, as far as the evidence goes
    upstream: bool = True  # the evidence points at PyTorch, so it gets an issue draft
    errors: list[Error] = []
    switches: list[Switch] = []
    ladder: list[Rung] = []
    evidence: list[Evidence] = []
    detail: str = ""
    logs: dict[int, str] = {}
    doc: str = ""
    cause: str = ""
    basis: str = ""
    known_by: str = ""
    control: str = ""  # a sentence: how its case fares on the control build
    link: str = ""
    related: list[str] = []
    fix: str = ""
    workaround: str = ""
    entry: str = ""  # for known.toml
    script: str = ""  # the repro's text; findings.json leaves it out
    family: str = ""

    def model_post_init(self, _: object) -> None:
        self.family = self.family or _family_of(self.spec)


class Note(BaseModel):
    """A `problem` means that the run could not do all that was asked. The doctor's lines are `examined`.

    A result that triage has `revised` takes the place of the first one when the run ends.
    """

    kind: Literal["problem", "notice", "workers", "unmatched", "examined", "coverage", "revised", "asked"]
    text: str = ""
    data: Any = None


class Asked(BaseModel):
    """The `data` of a note on what was asked: some judged result must have one of these under `key`."""

    key: Literal["mode", "family", "op"]
    name: str
    among: list[str]


class Reach(BaseModel):
    """The `data` of a note on coverage: what a search of one operation had compiled when an item ended."""

    op: str
    goals: list[str]  # traits
    covered: dict[str, list[str]]  # by mode
    obstacles: dict[str, str]  # why a case with this trait did not count


class Run(BaseModel):
    format: int = FORMAT
    status: Status = "running"
    exit_code: int | None = None
    seed: int
    started: str = ""
    seconds: float = 0.0
    counts: dict[str, int] = {}
    environment: dict[str, Any]
    settings: dict[str, Any] = {}
    problems: list[str] = []
    untested: list[str] = []  # the modes, families, operations and passes that were asked for and not judged
    notices: list[str] = []
    unmatched: list[str] = []  # entries of known.toml that applied and matched nothing
