"""The reference for a user's own program: its `expected`, or else what eager gave."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from harness._judge.compare import unpack
from harness._program.forms import Expectation, Expected
from harness._program.graph import Role
from harness._training.comparison import MULTIPLE
from harness._worker.outcome import Outcome

# The defaults of torch.testing.assert_close, as (rtol, atol).
_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
    torch.complex64: (1.3e-6, 1e-5),
    torch.complex128: (1e-7, 1e-7),
}


class _Shown(str):
    """A value that is known only by its repr."""

    def __repr__(self) -> str:
        return str(self)


def is_result(name: str) -> bool:
    """Whether a file's `expected` must account for this value. It need not say how a DTensor is distributed."""
    return name.startswith("result") and not name.endswith("'s distribution")


def from_reference(world_size: int, stated: Outcome | None, eager: Outcome | None) -> Expectation:
    """Results come from `stated` if there is one, and all else from `eager`."""
    expected = []
    for rank in range(world_size):
        seen: Mapping[str, Any] = eager.replies[rank]["rounds"][0] if eager else {}
        if stated:
            results = stated.replies[rank]["rounds"][0]
            seen = results | {name: value for name, value in seen.items() if not (is_result(name) or name in results)}
        expected.append([{name: _expect(name, value) for name, value in seen.items()}])
    return Expectation(expected, from_oracle=False, open_ended=eager is None)


def allowing_rounding(expected: Expectation, eager: Outcome, wide: Outcome) -> Expectation:
    """Each tensor may also be off by a multiple of eager's error, where the same program has run in float64."""

    def allowed(rank: int, name: str, each: Expected | None) -> Expected | None:
        rounds = [outcome.replies.get(rank, {}).get("rounds") or [{}] for outcome in (eager, wide)]
        packed = [seen[0].get(name) for seen in rounds]
        if not (each and each.rtol and all(isinstance(one, dict) for one in packed)):
            return each
        rounded, value = map(unpack, packed)
        if rounded.shape != value.shape or not rounded.is_floating_point() or not value.numel():
            return each
        error = float((rounded.double() - value).abs().max())
        # More than half the digits are not lost to rounding: that would be a fault of eager's in this dtype.
        plausible = error <= torch.finfo(rounded.dtype).eps ** 0.5 * float(value.abs().max())
        return replace(each, atol=max(each.atol, MULTIPLE * error)) if plausible else each

    values = [[{k: allowed(rank, k, v) for k, v in seen.items()}] for rank, (seen,) in enumerate(expected.values)]
    return replace(expected, values=values)


def why_incomparable(expected: Expectation) -> str:
    """What keeps agreement with this reference from meaning that the program is right."""
    values = [(name, each.value) for (seen,) in expected.values for name, each in seen.items() if each]
    for name, value in values:
        if isinstance(value, str) and (opaque := re.fullmatch(r"'<opaque (\w+)>'", value)):
            return (
                f"its {name} has the type {opaque[1]}, which gives no value to compare; return tensors or plain values"
            )
    if all(isinstance(value, str) and value in ("None", "()") for _, value in values) and not expected.open_ended:
        return "it returns nothing and has no tensor among its arguments; return what it computes"
    return ""


def _expect(name: str, value: Any) -> Expected:
    role: Role = "gradient" if name.startswith("argument") and ".grad" in name else "result"
    if isinstance(value, str):
        return Expected(_Shown(value), role)
    tensor = unpack(value)
    # A Python number has usually come from a float32 tensor.
    precision = torch.float32 if name.endswith(" (a number)") else tensor.dtype
    return Expected(tensor, role, *_TOLERANCES.get(precision, (0.0, 0.0)))
