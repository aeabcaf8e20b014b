"""Input values, chosen so that the documented result is exact whatever the order of evaluation."""

import math
from functools import cache, lru_cache
from random import Random

import torch

from harness._program.layouts import place
from harness._program.nodes import Drawn, Inapplicable, Tensor

Number = bool | int | float | complex

# Longer tensors repeat their values. A prime period keeps swapped power-of-two chunks visible.
_PERIOD = 251


def kind(dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return "bool"
    if dtype.is_complex:
        return "complex"
    if dtype.is_floating_point:
        return "float8" if dtype.itemsize == 1 else "float"
    return "int"


@lru_cache(256)
def numbers(node: Tensor) -> list[list[Number]]:
    """By rank. They repeat to fill its storage."""
    fill, dtype = node.fill, getattr(torch, node.dtype)
    if not isinstance(fill, Drawn):
        return [[bool(number) if dtype == torch.bool else number for number in each] for each in fill]
    by_rank, draw = [], wide if fill.wide else plain
    for rank, (shape, layout) in enumerate(zip(node.shapes, node.layouts, strict=True)):
        count = max(1, math.prod(shape)) if place(shape, layout)[0] is None else 2 * math.prod(shape) + 3
        by_rank.append(draw(dtype, min(_PERIOD, count), rank, len(node.shapes), fill.salt, fill.reduction or ""))
    return by_rank


@cache
def exact_limit(dtype: torch.dtype) -> int:
    """Every integer up to this magnitude is representable."""
    if dtype == torch.bool:
        return 1
    if kind(dtype) == "int":
        return torch.iinfo(dtype).max
    return int(2 / torch.finfo(dtype).eps)


def magnitude(tensor: torch.Tensor) -> torch.Tensor:
    """An upper bound on each finite element, in float64. Infinities and NaN never round, so count as 0."""
    tensor = tensor.detach()
    if tensor.is_complex():
        return magnitude(tensor.real) + magnitude(tensor.imag)
    return tensor.double().abs().nan_to_num(0, 0, 0)


def require_exact(bound: torch.Tensor, dtype: torch.dtype) -> None:
    if dtype != torch.bool and bound.numel() and bound.max().item() > exact_limit(dtype):
        raise Inapplicable("a value could round or overflow")


def plain(dtype: torch.dtype, count: int, rank: int, ranks: int, salt: int, reduction: str) -> list[Number]:
    """Small positive integers that differ by rank and position, with room for further arithmetic."""
    random = Random(f"{salt} {rank}")
    if dtype == torch.bool:
        return [index == 0 or (rank % 2 == 0 if index == 1 else random.random() < 0.5) for index in range(count)]
    step = ranks if reduction == "avg" and kind(dtype) == "int" else 1  # so that the average is whole
    top = 3 if reduction == "product" else max(2, min(97, exact_limit(dtype) // (4 * ranks * step)))
    if top == 97:
        drawn = [1 + (10 * rank + index + 7 * salt) % top for index in range(count)]
    else:
        drawn = [random.randint(1, top) for _ in range(count)]
    if dtype.is_complex:
        return [complex(number, 1 + (number + rank) % top) for number in drawn]
    return [number * step for number in drawn]


def wide(dtype: torch.dtype, count: int, rank: int, ranks: int, salt: int, reduction: str) -> list[Number]:
    """As much of the dtype's range as the reduction allows: all of it when data only moves."""
    random = Random(f"{salt} {rank}")
    if dtype == torch.bool:
        return [random.random() < 0.5 for _ in range(count)]
    if reduction in ("avg", "premul_sum") or (reduction == "product" and kind(dtype) != "float"):
        return plain(dtype, count, rank, ranks, salt + 1, reduction)
    if dtype.is_complex:
        parts = _wide_reals(dtype.to_real(), 2 * count, random, 2 * ranks, reduction)
        return [complex(*parts[at : at + 2]) for at in range(0, 2 * count, 2)]
    return [*_wide_reals(dtype, count, random, ranks, reduction)]


def _wide_reals(dtype: torch.dtype, count: int, random: Random, ranks: int, reduction: str) -> list[float]:
    drawn = [_wide_real(dtype, random, ranks, reduction) for _ in range(count)]
    # Rounded here, because the workers' torch may round a double to a narrow float otherwise than the oracle's.
    return torch.tensor(drawn, dtype=dtype).double().tolist() if dtype.is_floating_point else drawn


def _wide_real(dtype: torch.dtype, random: Random, ranks: int, reduction: str) -> float:
    floating = dtype.is_floating_point
    if reduction == "product":
        return random.choice((-1.0, 1.0)) * 2.0 ** random.randint(-(12 // ranks), 12 // ranks)
    if reduction == "sum":
        if floating and random.random() < 0.05:
            return random.choice((math.inf, -math.inf, math.nan))
        top = exact_limit(dtype) // (ranks + 1)
        return random.randint(-top if dtype.is_signed else 0, top)
    if not floating:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        return random.choice((low, high, 0)) if random.random() < 0.2 else random.randint(low, high)
    info = torch.finfo(dtype)
    if random.random() < 0.3:
        edges = [math.inf, -math.inf, -0.0, info.max, info.min, info.smallest_normal * info.eps]
        # torch does not say what MIN and MAX make of NaN.
        return random.choice(edges if reduction else [*edges, math.nan])
    exponent = random.randint(math.frexp(info.smallest_normal)[1], math.frexp(info.max)[1] - 1)
    return math.ldexp(random.uniform(-1, 1), exponent)


def literal(value: object) -> str:
    """Source for a value. Unlike repr, it keeps the infinities, NaN and -0.0 inside complex numbers."""
    if isinstance(value, complex):
        return f"complex({value.real!r}, {value.imag!r})"
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    return repr(value)
