"""Tensors as a repro spells them: small ones with torch alone, so that a simple fault needs no helper."""

import base64
import ctypes
import re
import zlib
from collections.abc import Mapping, Sequence
from math import inf, nan

import torch

from harness._program import prelude
from harness._program.emit import by_rank
from harness._program.forms import Expected
from harness._program.values import literal

_SPELLED_OUT = 64  # elements; longer tensors are compressed
_MADE = re.compile(r"(?m)^(    \w+ = )(tensor\(.*?\))((?:\.detach\(\))?(?:\.requires_grad_\(\))?)$")


def with_plain_tensors(text: str, world_size: int) -> str:
    """Each small tensor of a generated program becomes a `torch.tensor` with the same storage and strides."""

    def plain(line: re.Match[str]) -> str:
        scope = {"tensor": prelude.tensor, "torch": torch, "device": "cpu", "inf": inf, "nan": nan}
        made = [eval(line[2], scope | {"rank": rank}) for rank in range(world_size)]
        return line[1] + (_by_torch(made) or line[2]) + line[3]

    return _MADE.sub(plain, text)


def _by_torch(made: Sequence[torch.Tensor]) -> str:
    storages = [torch.empty(0, dtype=each.dtype).set_(each.untyped_storage()) for each in made]
    if not all(each.numel() and len(storage) <= _SPELLED_OUT for each, storage in zip(made, storages, strict=True)):
        return ""
    place = f"dtype={made[0].dtype}, device=device"
    if all(each._base is None for each in made):
        return f"torch.tensor({by_rank([each.tolist() for each in made])}, {place})"
    if any(each._base is None for each in made):
        return ""
    view = zip(*((tuple(each.shape), each.stride(), each.storage_offset()) for each in made), strict=True)
    flat = by_rank([storage.tolist() for storage in storages])
    return f"torch.tensor({flat}, {place}).as_strided({', '.join(map(by_rank, view))})"


def expected_source(seen: Mapping[str, Expected | None]) -> str:
    return "{" + ", ".join(f"{name!r}: {_value_source(each)}" for name, each in seen.items() if each) + "}"


def _value_source(expected: Expected) -> str:
    value = expected.value
    if not isinstance(value, torch.Tensor):
        return repr(repr(value))
    if not value.numel():
        source = f"torch.empty({tuple(value.shape)}, dtype={value.dtype})"
    elif value.numel() <= _SPELLED_OUT:
        source = f"torch.tensor({literal(value.tolist())}, dtype={value.dtype})"
    else:
        dense = value.contiguous()
        packed = base64.b64encode(zlib.compress(ctypes.string_at(dense.data_ptr(), dense.nbytes), 9)).decode()
        source = f"unpack({packed!r}, {value.dtype}, {tuple(value.shape)})"
    return f"({source}, {expected.rtol!r}, {expected.atol!r})" if expected.rtol or expected.atol else source


def comparison(everything: Sequence[Expected]) -> str:
    """The simplest test of `actual` against `wanted` that judges these values as the harness does."""
    tensors = [each for each in everything if isinstance(each.value, torch.Tensor)]
    tolerant = any(each.rtol or each.atol for each in tensors)
    signed = any(each.signed and bool((_reals(each.value) == 0).any()) for each in tensors)
    dtypes = {each.value.dtype for each in tensors}
    if dtypes == {torch.bool}:
        return "actual.view(torch.uint8).tolist() == wanted.tolist()"
    if tolerant or signed or torch.bool in dtypes or any(_reals(each.value).isnan().any() for each in tensors):
        return f"not mismatches(actual, wanted{', *tolerance' * tolerant}{', signed=True' * signed}).any()"
    return "actual.tolist() == wanted.tolist()"


def _reals(tensor: torch.Tensor) -> torch.Tensor:
    """Empty for whole numbers, which have no NaN and one zero."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.double() if tensor.is_floating_point() else torch.empty(0)
