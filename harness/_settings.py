"""What a user asked of a run, and what that comes to on this machine."""

import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness._config import parse_setting


@dataclass(frozen=True)
class Profile:
    world_sizes: tuple[int, ...]
    seed: int | None  # None draws a fresh one
    budget: float | None  # None runs a fixed number of cases, and so always the same ones
    limit: float | None = None  # seconds; a run of fixed cases that needs longer leaves some out, and says so


PROFILES = {
    "quick": Profile((2, 3), seed=0, budget=None, limit=1200),
    "nightly": Profile(tuple(range(1, 9)), seed=None, budget=3600),
}
DOCTOR_LIMIT = 420
MAX_WORLD_SIZE = 64
NO_BASELINE = "none"
STEPS = 3
TRAINING_DTYPES = ("float32", "bfloat16", "float16", "float64")


def shipped_cases() -> Path:
    return _shipped("_cases", "cases")


def shipped_plans() -> Path:
    return _shipped("_llama", "examples/llama")


def shipped_plan(stored: str) -> Path | None:
    """Our copy of a file that a run took from the shipped plans, on any machine and however conform was installed."""
    path = Path(stored)
    if not (path.match("harness/_llama/*.py") or path.match("examples/llama/*.py")):
        return None
    return next((own for own in shipped_plans().glob("*.py") if own.name == path.name), None)


def _shipped(in_wheel: str, in_checkout: str) -> Path:
    package = Path(__file__).resolve().parent
    return package / in_wheel if (package / in_wheel).is_dir() else package.parent / in_checkout


def fresh_seed() -> int:
    return secrets.randbelow(10**9)


@dataclass(frozen=True)
class Options:
    """The flags of `conform run`, `check` and `replay`. None means not given."""

    device: str | None = None
    backend: str | None = None
    python: str | None = None
    world_sizes: list[int] | None = None
    modes: list[str] | None = None
    families: list[str] | None = None
    passes: list[str] | None = None
    config: list[str] | None = None  # each NAME=VALUE
    keyword: str | None = None
    jobs: str | None = None
    profile: str = "quick"
    budget: float | None = None
    seed: int | None = None
    timeout: float | None = None
    fix: bool = False
    strict: bool = False
    preload: str | None = None
    baseline: str | None = None
    baseline_preload: str | None = None
    cases: str | None = None
    known: str | None = None
    cases_from: str | None = None
    carry: list[str] | None = None
    own_files: list[str] | None = None  # that stand for those of stored cases
    out: str | None = None
    shard: list[int] | None = None
    nnodes: int = 1
    nproc_per_node: int | None = None
    listen: str | None = None
    files: list[str] = field(default_factory=list)  # of `check`, as are the next two
    steps: int = STEPS
    dtype: str | None = None
    only: str | None = None  # of `replay`
    doctor: bool = False  # `doctor --deep`


@dataclass(frozen=True)
class Plan:
    """Options with every default resolved. It is JSON, because xdist workers get a copy."""

    options: Options
    python: str
    device: str
    backend: str
    world_sizes: list[int]
    modes: list[str]
    seed: int
    timeout: float
    budget: float | None
    limit: float | None
    pace: float  # scales the number of cases in a run without a budget
    jobs: int
    cases: str
    known: str | None
    preload: tuple[str, str] | None  # source and path
    environment: dict[str, Any]
    notices: list[str]
    started: float
    folder: str = ""
    baseline: str | None = None  # a release, an interpreter's path, or `none`
    baseline_preload: tuple[str, str] | None = None
    is_control: bool = False

    @property
    def stock_release(self) -> str:
        """The release of which the build under test is an exact model, the reference fixes aside, if there is one."""
        preloads = {each and each[0] for each in (self.preload, self.baseline_preload)}
        return self.environment["torch"].partition("+")[0] if self.environment["stock"] and len(preloads) == 1 else ""

    @property
    def is_its_own_baseline(self) -> bool:
        """Then every failure is known or old."""
        return self.baseline == self.stock_release and not self.options.fix

    @property
    def config(self) -> dict[str, Any]:
        return dict(map(parse_setting, self.options.config or ()))

    @property
    def folders(self) -> list[str]:
        """Where the user's own code may be imported from, after all else."""
        own = self.options.files or self.options.cases or self.options.own_files
        return [*[self.cases] * bool(self.options.cases), str(Path.cwd())] if own else []

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Plan":
        return cls(**{**data, "options": Options(**data["options"])})
