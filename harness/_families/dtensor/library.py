"""The operations to draw from, each with its samples: OpInfo's, and those of cases/dtensor.toml."""

from functools import cached_property
from math import prod
from random import Random

from harness._families.dtensor import opinfo
from harness._families.dtensor.case import Operand
from harness._families.dtensor.catalog import Catalog, Extra
from harness._families.dtensor.opinfo import Sample

FLOATS = ("float32", "float64", "bfloat16", "float16")
_OTHERS = ("int64", "bool")


class Library:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self._samples: dict[tuple[str, str], list[Sample]] = {}

    @cached_property
    def names(self) -> list[str]:
        names = {*opinfo.names(), *(extra.op for extra in self.catalog.extra)}
        return sorted(name for name in names if not self.catalog.leaves_out(name))

    def dtypes(self, name: str) -> tuple[str, ...]:
        supported = opinfo.dtypes(name) or {*FLOATS, "int64"}
        return tuple(dtype for dtype in (*FLOATS, *_OTHERS) if dtype in supported)

    def samples(self, name: str, dtype: str) -> list[Sample]:
        """Those of float32 serve every float."""
        key = name, "float32" if dtype in FLOATS else dtype
        if key not in self._samples:
            own = [each for extra in self.catalog.extra if extra.op == name for each in _samples(extra, key[1])]
            self._samples[key] = opinfo.samples(*key, swapped=name in self.catalog.swapped) + own
        return self._samples[key]


def _samples(extra: Extra, dtype: str) -> list[Sample]:
    random = Random(extra.op)

    def operand(at: int, shape: list[int]) -> Operand:
        count, bound = max(1, prod(shape)), extra.below.get(f"x{at}")
        if bound:  # distinct for as long as they can be, since a write to one place twice has no defined result
            return Operand(tuple(shape), " ".join(map(str, random.sample(range(bound), bound)[:count])), dtype="int64")
        digits = 3 if dtype in FLOATS else 0
        return Operand(tuple(shape), " ".join(f"{random.uniform(-9, 9):.{digits}f}" for _ in range(count)), dtype=dtype)

    operands = [tuple(operand(at, shape) for at, shape in enumerate(shapes)) for shapes in extra.shapes]
    return [Sample(code, each) for code in extra.code for each in operands]
