"""The nodes of a program. Each names tensors, and a field that is a tuple by rank may differ between ranks."""

import re
from dataclasses import dataclass
from typing import Literal

Shape = tuple[int, ...]
Ranks = tuple[int, ...]
Value = str | int  # of an option
Layout = Literal["contiguous", "transposed", "stepped", "offset", "channels_last", "expanded"]
Reduction = Literal["sum", "max", "min", "product", "avg", "premul_sum", "band", "bor", "bxor"]


class Inapplicable(Exception):
    """This is no program with one exact, documented result."""


@dataclass(frozen=True)
class Drawn:
    """Numbers that follow from a salt, and that this reduction cannot round."""

    salt: int
    wide: bool = False
    reduction: Reduction | None = None


@dataclass(frozen=True)
class Tensor:
    """An argument. A `watched` one is read back after the program, with the storage around it."""

    name: str
    dtype: str
    shapes: tuple[Shape, ...]
    layouts: tuple[Layout, ...]
    fill: Drawn | tuple[tuple[int, ...], ...]
    watched: bool = True
    leaf: bool = False  # it needs a gradient


@dataclass(frozen=True)
class Constant:
    """An argument that is no tensor. Only one that has a `number` can be used in a step."""

    name: str
    source: str
    number: int | None = None


@dataclass(frozen=True)
class Listed:
    """An argument that is a list of tensors, and None on all ranks but `only`. A call must not swap its items."""

    name: str
    items: tuple[str, ...]
    only: int | None = None


@dataclass(frozen=True)
class Alias:
    """On one rank, the argument `name` is the very same tensor as `other`."""

    name: str
    other: str
    rank: int


@dataclass(frozen=True)
class Step:
    """A local computation. The oracle evaluates the same expression as the workers."""

    name: str
    kind: str
    expression: str
    ranks: Ranks
    arithmetic: bool = False  # so it could round
    outside: bool = False  # it runs in eager, before the compiled function


@dataclass(frozen=True)
class Statement:
    """Source that changes no value, such as a wait. Within a Collective it is part of that call."""

    source: str
    ranks: Ranks
    outside: bool = False


@dataclass(frozen=True)
class Refusal:
    """Permission to raise, but only with a message that `pattern` finds."""

    reason: str
    pattern: str


@dataclass(frozen=True)
class Collective:
    """One call of an operation. What it computes is its family's to say, from these fields and its operands."""

    op: str
    ranks: Ranks
    statements: tuple[Statement, ...]
    shape: Shape  # of one rank's block
    operands: tuple[str, ...] = ()
    options: tuple[tuple[str, Value], ...] = ()
    reduction: Reduction | None = None
    answers: tuple[Value | tuple[Value, ...], ...] = ()  # that its case file was given
    requires: tuple[str, ...] = ()  # dotted names that torch must have
    refusals: tuple[Refusal, ...] = ()
    traced: bool = True  # Dynamo claims to trace it
    in_flight: bool = False  # it is still running when the compiled function starts
    must_reject: str = ""
    rejecting: Ranks = ()  # the ranks that have the invalid argument


Argument = Tensor | Constant | Listed
Node = Argument | Alias | Step | Statement | Collective


def statements(node: Node) -> tuple[Statement, ...]:
    if isinstance(node, Step):
        return (Statement(f"{node.name} = {node.expression}", node.ranks, node.outside),)
    return node.statements if isinstance(node, Collective) else (node,) if isinstance(node, Statement) else ()


def assigned(source: str) -> list[str]:
    target = re.match(r"([\w\[\], ]+) = ", source)
    return re.findall(r"\w+", target[1]) if target else []


def defines(node: Node) -> list[str]:
    if isinstance(node, Argument):
        return [node.name]
    return [name for statement in statements(node) for name in assigned(statement.source)]


# A name, but not an attribute or a keyword.
VARIABLE = re.compile(r"(?<![.\w])[A-Za-z_]\w*\b(?!=)")


def uses(node: Node) -> list[str]:
    """The names that it reads. Those that no node defines are the prelude's."""
    if isinstance(node, Listed | Alias):
        return list(node.items) if isinstance(node, Listed) else [node.name, node.other]
    own, named = defines(node), [name for each in statements(node) for name in VARIABLE.findall(each.source)]
    return [name for name in (*named, *getattr(node, "operands", ())) if name not in own]
