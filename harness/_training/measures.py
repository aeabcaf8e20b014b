"""What comes of holding training steps against one process. It is plain data, which the driver judges."""

from typing import TypedDict


class Measured(TypedDict):
    step: int  # from 1; 0 is before the first
    kind: str  # loss, gradient or weight; or output or output gradient, of a module
    name: str
    error: float  # both relative to the right value
    allowance: float
    shape: str  # of the mistake, in words, if it is a usual one


class Measures(TypedDict):
    values: list[Measured]
    outputs: list[Measured]  # of modules, in a step that was watched
    module: Measured | None  # the first that departs there
    precision: str  # the dtype whose rounding is allowed for
