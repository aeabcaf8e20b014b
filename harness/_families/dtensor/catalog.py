"""cases/dtensor.toml: what OpInfo lacks, what is left out, and what DTensor may refuse."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from harness._userfile import pattern, read_toml

FILE = "dtensor.toml"


def _python(code: str) -> str:
    try:
        compile(code, FILE, "exec")
    except SyntaxError as error:
        raise ValueError(f"this is not Python ({error.msg}); correct it") from error
    return code.strip()


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Extra(_Table):
    """Each piece of `code` runs on each list of `shapes`. An operand in `below` holds integers under that bound."""

    op: str = Field(pattern=r"^[\w.]+$")
    code: list[Annotated[str, AfterValidator(_python)]] = Field(min_length=1)
    shapes: list[list[list[Annotated[int, Field(ge=0)]]]] = Field(min_length=1)
    below: dict[str, Annotated[int, Field(gt=0)]] = {}


class LeftOut(_Table):
    reason: str
    ops: list[str]


class Allowed(_Table):
    reason: str
    error: Annotated[str, AfterValidator(pattern)] = Field(min_length=1)


class Catalog(_Table):
    """See docs/dtensor.md for each key."""

    format: Literal[1] = 1
    swapped: list[str] = []
    views: list[str] = []
    may_alias: list[str] = []
    as_sampled: list[str] = []
    left_out: list[LeftOut] = []
    refusal: list[Allowed] = []
    extra: list[Extra] = []

    def leaves_out(self, name: str) -> bool:
        return any(fnmatchcase(name, glob) for each in self.left_out for glob in each.ops)


def load_catalog(cases_folder: Path) -> Catalog | None:
    """A folder of case files need not have one."""
    path = cases_folder / FILE
    return read_toml(path, Catalog) if path.exists() else None
