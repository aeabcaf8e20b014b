"""Reads the TOML files that users write, and names what is wrong with them."""

from pathlib import Path
from typing import Any, TypeVar

import pydantic
import tomli

from harness._errors import ConformError

_UNKNOWN = ("extra_forbidden", "unexpected_keyword_argument")

Model = TypeVar("Model", bound=pydantic.BaseModel)


def read_toml(path: Path, model: type[Model]) -> Model:
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        data = tomli.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise ConformError(f"cannot read {path} ({error.strerror}); check the path") from error
    except UnicodeDecodeError as error:
        raise ConformError(f"{path} is not UTF-8 (byte {error.start}); save it as UTF-8") from error
    except tomli.TOMLDecodeError as error:
        raise ConformError(f"{path} is not valid TOML: {error}; correct that line") from error
    try:
        return model.model_validate(data)
    except pydantic.ValidationError as error:
        # A misspelt key is also a missing one, and the spelling is the more useful to hear of.
        problem = min(error.errors(), key=lambda each: each["type"] not in _UNKNOWN)
        complaint = {
            **dict.fromkeys(_UNKNOWN, "unknown key; remove or respell it"),
            "missing": "missing; add it",
        }.get(
            problem["type"],
            f"{problem['msg'].removeprefix('Value error, ')} (got {str(problem['input'])[:60]!r})",
        )
        raise ConformError(f"{path}: {_location(data, problem['loc'])}: {complaint}") from error


def _location(data: dict[str, Any], steps: tuple[int | str, ...]) -> str:
    if len(steps) < 2 or not isinstance(steps[1], int):
        return ".".join(map(str, steps))
    entry = data[str(steps[0])][steps[1]]
    label = f" ({entry['id']})" if isinstance(entry, dict) and "id" in entry else ""
    key = ".".join(str(step) for step in steps[2:] if isinstance(step, str))
    return f"{steps[0]} entry {steps[1] + 1}{label}" + (f", key {key}" if key else "")
