"""Reads operations and their arguments from the OpInfo samples of the driver's torch, and spells them as Python."""

import random
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from harness._cache import remembered
from harness._families.dtensor.case import Operand

_MOST_READ = 400  # samples of one variant; a few operations have thousands
_MOST_ELEMENTS, _MOST_OPERANDS = 2000, 12


@dataclass(frozen=True)
class Sample:
    code: str
    operands: tuple[Operand, ...]  # with no placements yet
    in_place: str = ""  # the code of that form, if there is one
    takes_out: bool = False
    differentiable: bool = True


class _Unspellable(Exception):
    pass


def names() -> list[str]:
    """Remembered, since loading OpInfo takes seconds that a run of other families should not pay."""
    return remembered(f"opinfo-{torch.__version__}", lambda: "\n".join(sorted(_variants()))).split()


@cache
def _variants() -> dict[str, list[Any]]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db
    found: dict[str, list[Any]] = {}
    for info in op_db:
        found.setdefault(info.name, []).append(info)
    return found


def dtypes(name: str) -> set[str]:
    return {_dtype_name(dtype) for info in _variants().get(name, ()) for dtype in info.supported_dtypes("cpu")}


def samples(name: str, dtype: str, *, swapped: bool) -> list[Sample]:
    """With `swapped`, OpInfo gives the first two arguments in the other order."""
    found = []
    for info in _variants().get(name, ()):
        for sample in _read(info, getattr(torch, dtype)):
            arguments = [sample.input, *sample.args]
            with suppress(_Unspellable):
                found.append(_spelled(info, [*arguments[1::-1], *arguments[2:]] if swapped else arguments, sample))
    return list(dict.fromkeys(found))


def _read(info: Any, dtype: torch.dtype) -> list[Any]:
    if dtype not in info.supported_dtypes("cpu"):
        return []
    states = random.getstate(), np.random.get_state()  # Hypothesis warns if a strategy changes them
    try:
        for seed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
            seed(0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return list(islice(info.sample_inputs_func(info, "cpu", dtype, False), _MOST_READ))
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _spelled(info: Any, arguments: list[Any], sample: Any) -> Sample:
    tensors: list[torch.Tensor] = []
    first, *rest = (_spell(each, tensors) for each in arguments)
    rest += [f"{key}={_spell(value, tensors)}" for key, value in sample.kwargs.items() if key != "device"]
    if not 0 < len(tensors) <= _MOST_OPERANDS:
        raise _Unspellable
    in_place = info.inplace_variant and first == "x0" and hasattr(torch.Tensor, f"{info.name}_")
    return Sample(
        _call(info.name, first, rest),
        tuple(map(operand_of, tensors)),
        f"x0.{info.name}_({', '.join(rest)})" if in_place else "",
        bool(info.supports_out),
        bool(info.supports_autograd),
    )


def _call(name: str, first: str, rest: list[str]) -> str:
    if name == "__getitem__":
        return f"{first}[{rest[0]}]"
    with suppress(AttributeError):
        if callable(attrgetter(path := name.removeprefix("torch."))(torch)):
            return f"torch.{path}({', '.join([first, *rest])})".replace("torch.nn.functional.", "F.")
    if not hasattr(torch.Tensor, name):
        return f"torch.ops.aten.{name}({', '.join([first, *rest])})"
    return f"{first}.{name}" + (f"({', '.join(rest)})" if callable(getattr(torch.Tensor, name)) else "")


def _spell(value: Any, tensors: list[torch.Tensor]) -> str:
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_complex() or value.numel() > _MOST_ELEMENTS:
            raise _Unspellable
        tensors.append(value)
        return f"x{len(tensors) - 1}"
    if isinstance(value, list | tuple):
        items = ", ".join(_spell(each, tensors) for each in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if value is Ellipsis:
        return "..."
    plain = (bool, int, float, str, slice, type(None), torch.dtype, torch.memory_format, torch.layout)
    if type(value) not in plain or value == "cpu":
        raise _Unspellable
    return repr(value)


def operand_of(tensor: torch.Tensor) -> Operand:
    """Floats keep four digits, which leaves a case readable and makes few ties."""
    numbers = tensor.detach().flatten().tolist()
    values = " ".join(f"{each:.4g}" if tensor.is_floating_point() else str(int(each)) for each in numbers)
    return Operand(tuple(tensor.shape), values or "0", dtype=_dtype_name(tensor.dtype))


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
