"""Finds the steps at which DTensor went wrong, by doing each again on the whole of the operands that it really had.

So a step is judged apart from the faults before it. The verdict on a case never rests on this: it only says where.
"""

import ast
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from harness._families.dtensor import placements
from harness._judge.distributed import read_parts
from harness._program.forms import Source
from harness._program.shards import wholes
from harness._program.traits import dtype_traits
from harness._worker.outcome import Outcome
from harness._worker.wire import REDISTRIBUTE

_RECORDING = """
from harness._worker.steps import recording
each_round, observe = recording(each_round, observe, most={most}, raises={raises})
"""


@dataclass(frozen=True)
class Step:
    op: str  # `redistribute`, or an ATen op with no overload
    rule: str  # DTensor's function for it, or `decomposition`
    harm: str  # value, misfit, copy, disagree, raises or stalls: see docs/dtensor.md
    traits: frozenset[str]

    def stalling(self) -> "Step":
        return replace(self, harm="stalls", traits=self.traits - {f"harm={self.harm}"} | {"harm=stalls"})


@dataclass(frozen=True)
class _Kept:
    name: str


def recorded(source: Source, *, most: int | None, raises: bool) -> Source:
    return replace(source, text=source.text + _RECORDING.format(most=most, raises=raises))


def faulty_steps(outcome: Outcome, world_size: int) -> list[Step]:
    """In order, up to the first that leaves nothing to go on with."""
    answers = [reply["rounds"][0] for _, reply in sorted(outcome.replies.items()) if reply["rounds"]]
    logs = [ast.literal_eval(each["steps"]) for each in answers]
    if not logs:
        return []
    parts = read_parts(answers)
    # The shortest log is that of the rank that raised first. Ranks that wait for it have given none.
    rank = min(range(len(logs)), key=lambda at: (len(logs[at]), not any(step["raised"] for step in logs[at])))
    values = wholes(parts, rank) if len(answers) == world_size else {}
    copies: list[Step] = []
    found: dict[int, Step] = {}
    for at, step in enumerate(logs[rank]):
        choices = {_choice(log[at], own) for log, own in zip(logs, parts, strict=True) if at < len(log)}
        if len(choices - {None}) > 1:
            chooser = next((each for each in logs[rank][at:] if each["op"] != REDISTRIBUTE), step)
            return [*found.values(), _described(chooser, "disagree", parts, rank)]
        told = {log[at]["gives"]: log[at] for log in logs if at < len(log) and not log[at]["raised"]}
        harm = "raises" if step["raised"] else max(_harm(each, values, parts) for each in told.values())
        if harm == "value" and len(told) > 1:  # the ranks go on with different numbers
            harm = "misfit"
        if harm and not any(inner >= step["first_inner"] for inner in found):
            found[at] = _described(step, harm, parts, rank)
        if harm in ("raises", "misfit"):
            break
        if any(at < len(log) and log[at]["copied"] for log in logs):
            copies.append(_described(step, "copy", parts, rank))
        elif copies and not step["backward"] and step["op"] != REDISTRIBUTE and _op(step)._schema.is_mutable:
            found.setdefault(at, copies[-1])  # a copy does no harm until something is written
    return list(found.values())


def every_step(outcome: Outcome) -> list[Step]:
    """Unjudged, as the lowest rank that answered took them."""
    answers = [reply["rounds"][0] for _, reply in sorted(outcome.replies.items()) if reply["rounds"]]
    parts = read_parts(answers)
    return [_described(step, "", parts, 0) for each in answers[:1] for step in ast.literal_eval(each["steps"])]


def _choice(step: Mapping[str, Any], parts: Mapping[str, Any]) -> tuple[object, ...] | None:
    """What a rank did, and how it then placed the tensors. None if it raised."""
    kept = [each.name for each in tree_leaves(_read(step["gives"])) if isinstance(each, _Kept)]
    return None if step["raised"] else (step["op"], *(parts.get(f"{name} as", [""])[0] for name in kept))


def _op(step: Mapping[str, Any]) -> Any:
    return attrgetter(step["op"])(torch.ops)


def _read(text: str) -> Any:
    class Names(dict[str, Any]):
        def __missing__(self, name: str) -> _Kept:
            return _Kept(name)

    return eval(text or "(), ()", {}, Names(torch=torch, inf=math.inf, nan=math.nan, device=lambda **_: "cpu"))


def _harm(step: Mapping[str, Any], values: Mapping[str, Any], everyone: Sequence[Mapping[str, Any]]) -> str:
    """Empty also where it cannot tell: this torch may lack the op, or an operand may be unreadable."""
    with suppress(Exception):
        takes, gives = (
            tree_map_only(_Kept, lambda kept: _fresh(values[kept.name]), _read(step[key])) for key in ("takes", "gives")
        )
        if any(isinstance(each, str) and each.startswith("not the ") for each in tree_leaves(gives)):
            return "misfit"
        if "empty" in step["op"]:  # uninitialised
            return ""
        *_, second, largest = sorted([0.0, *(max(map(_size, parts)) for parts in _operands(step, everyone))])
        wanted = takes[0] if step["op"] == REDISTRIBUTE else (_op(step)(*takes[0], **takes[1]), takes)
        pairs = list(zip(tree_leaves(gives), tree_leaves(wanted), strict=True))
        if any(a.dtype != b.dtype or a.shape != b.shape for a, b in pairs if torch.is_tensor(a) and torch.is_tensor(b)):
            return "misfit"
        return "" if all(_close(*pair, largest * max(1.0, second)) for pair in pairs) else "value"
    return ""


def _fresh(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value


def _size(tensor: torch.Tensor) -> float:
    finite = tensor.abs().double().nan_to_num(0, 0, 0) if tensor.is_floating_point() or tensor.is_complex() else None
    return float(finite.max()) if finite is not None and finite.numel() else 0.0


def _close(seen: Any, wanted: Any, operands: float) -> bool:
    """Loosely: a step must not be blamed for its rounding."""
    if not (isinstance(seen, torch.Tensor) and isinstance(wanted, torch.Tensor)):
        if isinstance(seen, float):
            return _close(torch.tensor(seen), torch.tensor(wanted, dtype=torch.float32), operands)
        return isinstance(seen, str) or seen is None or wanted is None or bool(seen == wanted)
    if not (seen.is_floating_point() or seen.is_complex()):
        return torch.equal(seen, wanted)
    eps = torch.finfo(seen.dtype).eps
    allowance = min(eps**0.5, 1e-3) * _size(wanted) + 4 * eps * (_size(wanted) + operands)
    return torch.allclose(seen, wanted, 0, allowance, equal_nan=True)


def _described(step: Mapping[str, Any], harm: str, everyone: Sequence[Mapping[str, Any]], rank: int) -> Step:
    parts = everyone[rank]
    op = step["op"].rpartition(".")[0] or step["op"]
    (arguments, keywords), gives = _read(step["takes"]), _read(step["gives"])
    traits = {f"harm={harm}", *["backward"] * step["backward"], *_lying(gives[0], parts, "gives")}
    traits |= {*_lying((arguments, keywords), parts, "placed"), *_lying(arguments[:1], parts, "first")}
    tensors = [parts[each.name] for each in tree_leaves((arguments, keywords)) if isinstance(each, _Kept)]
    if tensors := [each for each in tensors if isinstance(each, torch.Tensor)]:
        traits |= dtype_traits(str(tensors[0].dtype).removeprefix("torch."))
        operands = _operands(step, everyone)
        traits |= {"nan" for each in operands for part in each if part.isnan().any()}
        first = torch.cat([part.flatten() for part in operands[0]])
        traits |= {"repeats"} if not first.is_complex() and len(first.unique()) < len(first) else set()
    traits |= {"complex_number" for each in tree_leaves((arguments, keywords)) if isinstance(each, complex)}
    given = [own.get(each.name) for own in everyone for each in tree_leaves(gives[0]) if isinstance(each, _Kept)]
    traits |= {"infinite" for part in given if isinstance(part, torch.Tensor) and not part.isfinite().all()}
    with suppress(AttributeError):
        traits |= set(_arguments(_op(step), arguments, keywords))
        traits |= {"in_place"} if op.endswith("_") and torch.Tag.inplace_view not in _op(step).tags else set()
    return Step(op, step["rule"] or op, harm, frozenset(traits))


def _operands(step: Mapping[str, Any], everyone: Sequence[Mapping[str, Any]]) -> list[list[torch.Tensor]]:
    """Each as the ranks' parts, which round by their own size and not by that of their sum."""
    names = [each.name for each in tree_leaves(_read(step["takes"])) if isinstance(each, _Kept)]
    found = [[parts[name] for parts in everyone if torch.is_tensor(parts.get(name))] for name in names]
    return [parts for parts in found if parts]


def _lying(values: Any, parts: Mapping[str, Any], key: str) -> Iterator[str]:
    for kept in (each for each in tree_leaves(values) if isinstance(each, _Kept)):
        if f"{kept.name} as" not in parts:
            yield f"{key}={'plain' if isinstance(parts[kept.name], torch.Tensor) else 'masked'}"
            continue
        claimed, how, sizes, shape, *_ = parts[f"{kept.name} as"]
        lying = tuple(
            f"S{each % max(1, len(shape))}" if isinstance(each, int) else f"P{each}" if each else "R" for each in how
        )
        private = {name for word, name in (("Norm", "partial_norm"), ("Strided", "strided")) if word in claimed}
        yield from placements.traits(
            placements.kinds(shape, lying, sizes) - ({"replicate"} if private else set()) | private, key
        )
        yield from ["2d"] * (len(sizes) > 1) + ["no_elements"] * (0 in shape) + [f"{key}=scalar"] * (not shape)


def _arguments(op: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Iterator[str]:
    """`with=NAME` for each that is given, and `NAME=VALUE` for a plain one, given or not."""
    for at, each in enumerate(op._schema.arguments):
        value = arguments[at] if at < len(arguments) else keywords.get(each.name, each.default_value)
        if value is not None:
            yield f"with={each.name}"
        if isinstance(value, bool | int | float | str):
            yield f"{each.name}={value}"
        elif isinstance(value, list) and not value:
            yield f"{each.name}=()"
        elif isinstance(value, torch.dtype):
            yield f"to={str(value).removeprefix('torch.')}"
