"""Reads the files that users write, and names what is wrong with them."""

import re
from importlib.util import decode_source
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import tomli
from packaging.specifiers import SpecifierSet

from harness._errors import ConformError

MAX_FILE_BYTES = 16 << 20
_UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")
_UNKNOWN = ("extra_forbidden", "unexpected_keyword_argument")

Model = TypeVar("Model", bound=pydantic.BaseModel)


def read_python(path: Path) -> str:
    raw = _read(path)
    try:
        source = raw.decode("utf-16") if raw[:2] in _UTF16_MARKS else decode_source(raw)
        source = source.replace("\r\n", "\n")
        compile(source, str(path), "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise ConformError(f"{path} is not valid Python ({error}); fix it") from error
    return source


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConformError(f"cannot read {path} ({error.strerror}); check the path") from error
    if len(raw) > MAX_FILE_BYTES:
        raise ConformError(f"{path} is past the limit of {MAX_FILE_BYTES >> 20} MB; keep data in a file of its own")
    return raw


def read_toml(path: Path, model: type[Model]) -> Model:
    raw = _read(path)
    try:
        text = raw.decode("utf-16" if raw[:2] in _UTF16_MARKS else "utf-8-sig")
        data = tomli.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except UnicodeDecodeError as error:
        raise ConformError(f"{path} is not UTF-8 (byte {error.start}); save it as UTF-8") from error
    except tomli.TOMLDecodeError as error:
        raise ConformError(f"{path} is not valid TOML: {error}; correct that line") from error
    try:
        return model.model_validate(data)
    except pydantic.ValidationError as error:
        # A misspelt key is also a missing one, and the spelling is the more useful to hear of.
        problem = min(error.errors(), key=lambda each: each["type"] not in _UNKNOWN)
        complaint = {**dict.fromkeys(_UNKNOWN, "unknown key; remove or respell it"), "missing": "missing; add it"}.get(
            problem["type"], f"{problem['msg'].removeprefix('Value error, ')} (got {str(problem['input'])[:60]!r})"
        )
        raise ConformError(f"{path}: {_location(data, problem['loc'])}: {complaint}") from error


def pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from error
    return text


def release_range(text: str) -> str:
    SpecifierSet(text)
    return text


def dotted_keys(table: object) -> object:
    """TOML reads a key with dots as nested tables, unless it is quoted. Both mean the same here."""
    if not isinstance(table, dict):
        return table
    flat: dict[str, object] = {}
    for key, value in table.items():
        inner = dotted_keys(value)
        flat |= {f"{key}.{name}": item for name, item in inner.items()} if isinstance(inner, dict) else {key: value}
    return flat


def _location(data: dict[str, Any], steps: tuple[int | str, ...]) -> str:
    if len(steps) < 2 or not isinstance(steps[1], int):
        return ".".join(map(str, steps))
    entry = data[str(steps[0])][steps[1]]
    label = f" ({entry['id']})" if isinstance(entry, dict) and "id" in entry else ""
    key = ".".join(str(step) for step in steps[2:] if isinstance(step, str))
    return f"{steps[0]} entry {steps[1] + 1}{label}" + (f", key {key}" if key else "")
