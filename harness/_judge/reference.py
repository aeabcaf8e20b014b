"""The reference for a user's own program: its `expected`, or else what eager gave."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from harness._judge.compare import unpack
from harness._render.program import Expected, Program, Role
from harness._run.outcome import Outcome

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


def with_reference(program: Program, stated: Outcome | None, eager: Outcome | None) -> Program:
    """Results come from `stated` if there is one; gradients always come from eager."""
    expected = []
    for rank in range(program.world_size):
        seen: Mapping[str, Any] = eager.replies[rank]["calls"][0] if eager else {}
        if stated:
            gradients = {name: value for name, value in seen.items() if not name.startswith("result")}
            seen = {**stated.replies[rank]["calls"][0], **gradients}
        expected.append([{name: _expect(name, value) for name, value in seen.items()}])
    return replace(program, expected=expected, open_ended=eager is None)


def _expect(name: str, value: Any) -> Expected:
    role: Role = "result" if name.startswith("result") else "gradient"
    if isinstance(value, str):
        return Expected(_Shown(value), role)
    tensor = unpack(value)
    return Expected(tensor, role, *_TOLERANCES.get(tensor.dtype, (0.0, 0.0)))
