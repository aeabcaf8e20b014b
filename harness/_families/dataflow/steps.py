"""The local steps between calls. Their source names no size, so one graph can serve other sizes."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Kind:
    """`{0}` and so on are its operands. An `unsure` result may be a view or a copy, so neither may be written to."""

    source: str
    effect: Literal["new", "view", "unsure", "writes"] = "new"
    differentiable: bool = True

    @property
    def operands(self) -> int:
        return sum(f"{{{at}}}" in self.source for at in range(3))


STEPS = {
    "scale": Kind("{0} * 2"),
    "shift": Kind("{0} + 1"),
    "halve": Kind("{0} / 2"),
    "quarter": Kind("{0} / 4"),
    "relu": Kind("torch.relu({0} - 2)"),
    "copy": Kind("{0}.clone()"),
    "cast": Kind("{0}.to(torch.{dtype})", "unsure"),
    "row_sums": Kind("{0}.sum(1)"),
    "gram": Kind("{0}.t() @ {0}"),
    "custom_op": Kind("opaque({0})", differentiable=False),
    "transposed": Kind("{0}.t()", "view"),
    "stepped": Kind("{0}[..., ::2]", "view"),
    "second_half": Kind("{0}.chunk(2)[1]", "view"),
    "own_chunk": Kind("{0}.chunk({size})[rank]", "view"),
    "flat": Kind("{0}.flatten()", "unsure"),
    "in_place": Kind("{0}.add_(1)", "writes", differentiable=False),
    "custom_in_place": Kind("bumped({0})", "writes", differentiable=False),
    "accumulate": Kind("{0}.add_({1})", "writes", differentiable=False),
    "add": Kind("{0} + {1}"),
    "add_alpha": Kind("torch.add({0}, {1}, alpha=2)"),
    "sub": Kind("{0} - {1}"),
    "mul": Kind("{0} * {1}"),
    "maximum": Kind("torch.maximum({0}, {1})", differentiable=False),
    "cat": Kind("torch.cat([{0}, {1}])"),
    "cat_last": Kind("torch.cat([{0}, {1}], dim=-1)"),
    # With a gradient, the ranks would disagree on which calls the backward pass makes.
    "picked": Kind("{0} if rank == {odd} else {1}", "unsure", differentiable=False),
    "matmul": Kind("{0} @ {1}"),
    "addmm": Kind("torch.addmm({2}, {0}, {1}, beta=2, alpha=2)"),
}
