"""Options of torch's config modules, as users name them and as workers and repros set them."""

import ast
import re
from collections.abc import Iterable
from typing import Any

Config = tuple[tuple[str, Any], ...]

_NAME = re.compile(r"(torch(?:\.\w+)*?\.config\w*)\.(\w+(?:\.\w+)*)")


def split_option(name: str) -> tuple[str, str]:
    """Its module and its key. Raises ValueError."""
    if not (match := _NAME.fullmatch(name)):
        raise ValueError("name the option in full, like torch._functorch.config.cse")
    return match[1], match[2]


def is_function(value: object) -> bool:
    """A function is given as its source."""
    return isinstance(value, str) and bool(re.match(r"lambda\b.*:", value))


def parse_setting(text: str) -> tuple[str, Any]:
    """NAME=VALUE, where the value is a Python literal, a lambda or a bare word. Raises ValueError."""
    name, equals, value = (part.strip() for part in text.partition("="))
    split_option(name)
    if not equals:
        raise ValueError("write NAME=VALUE")
    try:
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(value.lower(), value))
    except (ValueError, SyntaxError):
        if value.startswith(("[", "(", "{", "'", '"')):
            raise ValueError("write the value as in Python, with quotes around each string in it") from None
        return name, value


def as_code(config: Iterable[tuple[str, Any]]) -> str:
    settings = dict(config)
    imports = [f"import {module}\n" for module in dict.fromkeys(split_option(name)[0] for name in settings)]
    return "".join([*imports, *(f"{n} = {v if is_function(v) else repr(v)}\n" for n, v in settings.items())])
