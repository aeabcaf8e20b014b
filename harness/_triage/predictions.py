"""Whether a failure's values are exactly those that a known fault gives."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from harness._case import Case
from harness._catalog import Collective
from harness._judge.compare import compare, unpack
from harness._judge.verdict import Judgement
from harness._modes import EAGER
from harness._render import semantics
from harness._render.builder import render
from harness._render.choices import Inapplicable
from harness._render.program import Expected, Program

_SURROUNDINGS = {"before", "view_layout", "after", "result", "result_view", "before_graph"}


def _agree(
    program: Program, judgement: Judgement, reread: Callable[[Any, Expected], Any] = lambda seen, _: seen
) -> bool:
    """Whether each value that was judged wrong is what this program expects, once `reread` has had it."""
    for wrong in judgement.mismatches:
        seen = judgement.outcome.replies[wrong.rank]["calls"][wrong.call].get(wrong.name)
        calls = program.expected[wrong.rank]
        wanted = calls[wrong.call % len(calls)].get(wrong.name)
        if not isinstance(seen, dict) or wanted is None:
            return False
        if compare(wrong.rank, wrong.call, {wrong.name: reread(seen, wanted)}, {wrong.name: wanted}):
            return False
    return True


def _modelled(
    model: semantics.Semantics, program: Program, judgement: Judgement, catalog: Mapping[str, Collective]
) -> bool | None:
    assert program.case is not None
    try:
        predicted = render(program.case, catalog, semantics=model)
    except Inapplicable:
        return None
    return _agree(predicted, judgement) if predicted.text == program.text else None


def _truthy(dtype: str, program: Program, judgement: Judgement) -> bool:
    """The results are right, if one reads these stored numbers as truth values."""

    def as_bools(seen: Any, _: Expected) -> Any:
        if seen["dtype"] != dtype:
            return seen
        numbers = unpack(seen).view(torch.uint8) if dtype == "bool" else unpack(seen)
        return seen | {"dtype": "bool", "data": (numbers != 0).numpy().tobytes()}

    return _agree(program, judgement, as_bools)


def _reshaped(program: Program, judgement: Judgement) -> bool:
    def reshape(seen: Any, wanted: Expected) -> Any:
        return seen | {"shape": wanted.value.shape} if unpack(seen).numel() == wanted.value.numel() else seen

    return _agree(program, judgement, reshape)


def _other_strides(program: Program, judgement: Judgement) -> bool:
    same_shape_and_dtype = r"traced as (\(\([\d, ]*\), torch\.\w+), .*, really \1, "
    return all(re.search(same_shape_and_dtype, mismatch.text) for mismatch in judgement.mismatches)


# A model takes the oracle's place, so it also predicts what later steps make of the wrong values.
_MODELS = {
    "raw_memory": semantics.RawMemory(),
    "raw_inputs": semantics.RawInputs(),
    "memory_order": semantics.MemoryOrder(),
    "unwritten": semantics.Unwritten(),
    "parts_apart": semantics.PartsApart(),
    "always_sums": semantics.AlwaysSums(),
    "gradient_of_sum": semantics.GradientOfSum(),
    "gradient_reduced_alike": semantics.GradientReducedAlike(),
}
_READINGS: dict[str, Callable[[Program, Judgement], bool]] = {
    "true_as_any_byte": partial(_truthy, "bool"),
    "bool_as_int64": partial(_truthy, "int64"),
    "reshaped": _reshaped,
    "other_strides": _other_strides,
}
PREDICTIONS = (*_MODELS, *_READINGS)


def comes_true(
    name: str, program: Program, mode: str, judgement: Judgement, catalog: Mapping[str, Collective]
) -> bool | None:
    """None where it cannot tell: a compiler lays out the tensors of other steps as it likes."""
    assert program.case is not None
    if judgement.verdict != "wrong" or len(program.case.calls) > 1:
        return None
    if name in _MODELS:
        return _modelled(_MODELS[name], program, judgement, catalog) if mode == EAGER or is_bare(program.case) else None
    return _READINGS[name](program, judgement) if is_bare(program.case) else None


def is_bare(case: Case) -> bool:
    """One call, with no step around it and the same mode on every rank."""
    alone = len(case.calls) == 1 and _SURROUNDINGS.isdisjoint(case.calls[0].options)
    return alone and "odd_eager" not in case.options and case.options.get("grad") != "weights"
