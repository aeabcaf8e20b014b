"""Which of a program's collectives each of its tensors depends on."""

from collections.abc import Sequence

import torch


class Lineage:
    def __init__(self) -> None:
        self.current = 0  # the collective that new variables belong to
        self.owners: dict[str, int] = {}
        self.origins: dict[str, str] = {}  # for a variable made after the last collective: the result that it is from
        self.feeders: list[set[int]] = []  # by collective: itself, and the earlier ones that its inputs depend on
        self._operands: list[Sequence[torch.Tensor]] = []

    def begin(self, operands: Sequence[torch.Tensor]) -> None:
        """The next collective. `operands` fills up as it is described."""
        self.current = len(self.feeders)
        self.feeders.append({self.current})
        self._operands.append(operands)

    def take(self, name: str) -> None:
        """The current collective uses an earlier variable, which any call since may have written to."""
        self.feeders[self.current].update(*self.feeders[self.owners[name] : self.current])

    def makers(self, name: str, value: object, written: Sequence[torch.Tensor], *, gradient: bool) -> tuple[int, ...]:
        """The collective that produced a variable's value on one rank, then the others that could have spoilt it."""
        producer = owner = self.owners[name]
        users = []
        if isinstance(value, torch.Tensor) and len(self.feeders) > 1:
            users = [at for at, operands in enumerate(self._operands) if shares_storage(value, operands)]
            producer = max([owner, *users]) if shares_storage(value, written) else owner
        if gradient:
            users += [at for at, feeders in enumerate(self.feeders) if producer in feeders]
        return producer, *sorted(self.feeders[owner].union(*(self.feeders[at] for at in users)) - {producer})


def shares_storage(tensor: torch.Tensor, others: Sequence[torch.Tensor]) -> bool:
    return any(tensor.untyped_storage() is other.untyped_storage() for other in others)
