"""Holds what one rank observed against the oracle."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from harness._program.forms import Expected
from harness._program.graph import Role
from harness._program.prelude import mismatches
from harness._worker.wire import Packed


@dataclass(frozen=True)
class Mismatch:
    rank: int
    round: int
    name: str
    role: Role
    text: str
    aspect: str = ""  # of a tensor: shape, dtype or values
    position: int = 0  # of the first wrong element, in the flattened tensor
    makers: tuple[int, ...] = (0,)  # as in Expected
    maker: str = ""  # names the first of them, in a program of several calls

    @property
    def misshapen(self) -> bool:
        return self.aspect == "shape"

    def __str__(self) -> str:
        place = [f"rank {self.rank}", f"round {self.round + 1}" if self.round else "", self.maker]
        return f"{', '.join(filter(None, place))}: {self.text}"


def unpack(packed: Packed) -> torch.Tensor:
    dtype = getattr(torch, packed["dtype"])
    if not packed["data"]:
        return torch.empty(packed["shape"], dtype=dtype)
    return torch.frombuffer(bytearray(packed["data"]), dtype=dtype).view(packed["shape"])


def elements(tensor: torch.Tensor, start: int, count: int) -> list[str]:
    """Elements as text. A bool that is neither 0 nor 1 shows its byte."""
    if tensor.dtype == torch.bool:
        raw = tensor.view(torch.uint8).reshape(-1)[start : start + count].tolist()
        return [{0: "False", 1: "True"}.get(byte, f"byte {byte}") for byte in raw]
    return [repr(value) for value in tensor.reshape(-1)[start : start + count].tolist()]


def wrong_elements(actual: torch.Tensor, expected: Expected) -> torch.Tensor:
    mask: torch.Tensor = mismatches(actual, expected.value, expected.rtol, expected.atol, expected.signed)
    return mask.reshape(-1)


def compare(
    rank: int, round_: int, observed: Mapping[str, Any], expected: Mapping[str, Expected | None]
) -> list[Mismatch]:
    """An expectation of None leaves that value unspecified."""
    found = []
    for name, wanted in expected.items():
        if wanted and (difference := _difference(name, observed.get(name), wanted)):
            found.append(Mismatch(rank, round_, name, wanted.role, *difference, wanted.makers))
    surplus = [name for name in observed if name not in expected]
    return found + [Mismatch(rank, round_, name, "result", f"{name} should not exist") for name in surplus]


def _same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    """The usual case, and far cheaper than comparing values."""
    flat = [tensor.resolve_conj().contiguous().view(-1) for tensor in (first, second)]
    return not first.numel() or torch.equal(*(each.as_strided(each.shape, (1,)).view(torch.uint8) for each in flat))


def _difference(name: str, seen: Packed | str | None, expected: Expected) -> tuple[str, str, int] | None:
    wanted = expected.value
    if seen is None:
        return f"{name} is missing", "", 0
    if not isinstance(wanted, torch.Tensor):
        if seen == repr(wanted):
            return None
        shown = seen if isinstance(seen, str) else "a tensor"
        text = f"{name}: {shown[1:-1]}" if expected.role == "metadata" else f"{name} is {shown}, expected {wanted!r}"
        return text, "", 0
    if isinstance(seen, str):
        return f"{name} is {seen}, expected a tensor", "", 0
    actual = unpack(seen)
    if actual.shape != wanted.shape:
        return f"{name} has shape {tuple(actual.shape)}, expected {tuple(wanted.shape)}", "shape", 0
    if actual.dtype != wanted.dtype:
        return f"{name} has dtype {actual.dtype}, expected {wanted.dtype}", "dtype", 0
    if _same_bytes(actual, wanted):
        return None
    wrong = wrong_elements(actual, expected)
    if not wrong.any():
        return None
    first = int(wrong.byte().argmax())
    index: list[int] = []
    rest = first
    for size in reversed(wanted.shape):
        rest, at = divmod(rest, size)
        index.insert(0, at)
    change = " (it must stay unchanged)" if expected.role == "input" else ""
    values = f"is {elements(actual, first, 1)[0]}, expected {elements(wanted, first, 1)[0]}"
    text = f"{name}{index or ''} {values}{change}; {int(wrong.sum())} of {wrong.numel()} elements differ"
    return text, "values", first
