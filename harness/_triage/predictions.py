"""Whether a failure's values are exactly those that a known fault gives."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from harness._families.base import Family
from harness._families.subject import Subject
from harness._judge.compare import compare, unpack
from harness._judge.order import out_of_step
from harness._judge.verdict import Judgement
from harness._modes import EAGER
from harness._program import semantics
from harness._program.forms import Expected
from harness._program.nodes import Inapplicable

_Reading = Callable[[Subject, Judgement], bool]


def _agree(
    subject: Subject, judgement: Judgement, reread: Callable[[Any, Expected], Any] = lambda seen, _: seen
) -> bool:
    """Whether each value that was judged wrong is what this program expects, once `reread` has had it."""
    for wrong in judgement.mismatches:
        seen = judgement.outcome.replies[wrong.rank]["rounds"][wrong.round].get(wrong.name)
        wanted = subject.expected.at(wrong.rank, wrong.round).get(wrong.name)
        if not isinstance(seen, dict) or wanted is None:
            return False
        if compare(wrong.rank, wrong.round, {wrong.name: reread(seen, wanted)}, {wrong.name: wanted}):
            return False
    return True


def _modelled(
    model: semantics.Semantics, subject: Subject, judgement: Judgement, family: Family[Any], reading: _Reading = _agree
) -> bool | None:
    try:
        predicted = family.under(subject.case, model)
    except (Inapplicable, RuntimeError):  # a step may not take what the model gives
        return None
    return reading(predicted, judgement) if predicted else None


def _truthy(dtype: str, subject: Subject, judgement: Judgement) -> bool:
    """The results are right, if one reads these stored numbers as truth values."""

    def as_bools(seen: Any, _: Expected) -> Any:
        if seen["dtype"] != dtype:
            return seen
        numbers = unpack(seen).view(torch.uint8) if dtype == "bool" else unpack(seen)
        return seen | {"dtype": "bool", "data": (numbers != 0).numpy().tobytes()}

    return _agree(subject, judgement, as_bools)


def _reshaped(subject: Subject, judgement: Judgement) -> bool:
    def reshape(seen: Any, wanted: Expected) -> Any:
        return seen | {"shape": wanted.value.shape} if unpack(seen).numel() == wanted.value.numel() else seen

    return _agree(subject, judgement, reshape)


def _other_strides(subject: Subject, judgement: Judgement) -> bool:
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
_READINGS: dict[str, _Reading] = {
    "true_as_any_byte": partial(_truthy, "bool"),
    "bool_as_int64": partial(_truthy, "int64"),
    "reshaped": _reshaped,
    "other_strides": _other_strides,
}
_READ_MODELS = {"rank_order": (semantics.RankOrder(), _reshaped)}
_OUT_OF_STEP = "out_of_step"
PREDICTIONS = (*_MODELS, *_READINGS, *_READ_MODELS, _OUT_OF_STEP)


def comes_true(name: str, subject: Subject, mode: str, judgement: Judgement, family: Family[Any]) -> bool | None:
    """None where it cannot tell: a compiler lays out the tensors of other steps as it likes."""
    if judgement.verdict != "wrong" or len(subject.traits) > 1:
        return None
    if name == _OUT_OF_STEP:  # like calls can swap unrecorded, but a lone one cannot
        return bool(out_of_step(judgement.outcome.issued)) if judgement.outcome.issued else None
    bare = "steps" not in family.surroundings(subject.case)
    if name in _MODELS:
        return _modelled(_MODELS[name], subject, judgement, family) if mode == EAGER or bare else None
    if name in _READ_MODELS:
        model, reading = _READ_MODELS[name]
        return _modelled(model, subject, judgement, family, reading) if bare else None
    return _READINGS[name](subject, judgement) if bare else None
