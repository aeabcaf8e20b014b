"""A run folder is data: what every family needs to refuse a case that conform could not have written."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch

from harness._errors import ConformError
from harness._program.nodes import Shape, Value
from harness._settings import MAX_WORLD_SIZE

MOST_ELEMENTS = 1 << 24  # of one tensor
_MOST_ON_ALL_RANKS, _MOST_DIMENSIONS = 1 << 27, 64


class Refused(ConformError):
    """A stored case that may not run. The message goes on from the case's name."""


@dataclass(frozen=True)
class Own:
    """The code that this user vouches for, besides the case files."""

    files: Mapping[str, str] = field(default_factory=dict)  # the text of those named on the command line, by path
    witnesses: Sequence[Any] = ()


NOTHING_OWN = Own()


def shown(value: object) -> str:
    """Short, on one line, and with no control character."""
    text = ascii(value)
    return text if len(text) <= 120 else f"{text[:117]}..."


def foreign(what: str, value: object) -> Refused:
    return Refused(f"has the {what} {shown(value)}, which conform does not write; ask for an unedited folder")


def check_world_size(size: int) -> None:
    if not 0 < size <= MAX_WORLD_SIZE:
        raise Refused(f"has world size {shown(size)}, outside 1 to {MAX_WORLD_SIZE}; ask for an unedited folder")


def check_shape(shape: Shape, world_size: int, most: int = MOST_ELEMENTS) -> None:
    if len(shape) > _MOST_DIMENSIONS or min(shape, default=0) < 0:
        raise foreign("shape", shape)
    if prod(shape) > most or prod(filter(None, shape)) > min(MOST_ELEMENTS, _MOST_ON_ALL_RANKS // world_size):
        raise Refused(f"has the shape {shown(shape)}, which is too large; ask for an unedited folder")


def check_dtype(name: Value) -> None:
    if not isinstance(vars(torch).get(str(name)), torch.dtype):
        raise foreign("dtype", name)


def check_words(options: Mapping[str, Value]) -> None:
    """For options that no list of values holds. They become traits, which a repro's heading quotes."""
    for name, value in options.items():
        if not re.fullmatch(r"\w+", name) or not re.fullmatch(r"-?\w+", str(value)):
            raise foreign("option", {name: value})
