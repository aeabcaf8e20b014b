"""Holds a stored case to what this family writes, in every field that becomes source."""

import re
from collections.abc import Sequence

from harness._families.dtensor.case import Case
from harness._families.dtensor.grammar import is_form_of, is_operation
from harness._families.dtensor.oracle import MOST_ELEMENTS
from harness._families.stored import Refused, check_dtype, check_shape, check_world_size, foreign, shown

_PLACEMENT = re.compile(r"R|S[0-9]{1,2}|P(sum|avg|max|min)")
_MOST_MESH_DIMENSIONS = 8


def check(case: Case, trusted: Sequence[str]) -> None:
    """`trusted` is the code in the user's own files."""
    if not 0 < len(case.mesh) <= _MOST_MESH_DIMENSIONS or min(case.mesh) < 1:
        raise foreign("mesh", case.mesh)
    check_world_size(case.world_size)
    for operand in case.operands:
        check_dtype(operand.dtype)
        check_shape(operand.shape, case.world_size, MOST_ELEMENTS)
        if not re.fullmatch(r"[\w\s.+-]*", operand.values):
            raise foreign("values", operand.values)
    for placements in (case.incoming, *(x.placements for x in case.operands), *(call.to for call in case.calls)):
        if not all(map(_PLACEMENT.fullmatch, placements)):
            raise foreign("placements", placements)
    for call in case.calls:
        if not re.fullmatch(r"dtensor\.[\w.+-]+", call.op):
            raise foreign("operation", call.op)
        if not (is_operation(call.code) or is_form_of(call.code, trusted)):
            raise Refused(
                f"has the code {shown(call.code)}, which is no operation on tensors and literals; "
                "if it is your own, give the --cases or --known that has it as an extra or a witness"
            )
