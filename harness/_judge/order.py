"""Whether ranks issued their collectives in one order. A repro script carries a copy."""

from collections.abc import Mapping, Sequence
from typing import Any


def out_of_step(sequences: Mapping[int, Sequence[Any]]) -> str:
    """Where two ranks first part, over the groups that both are in. Empty if no two do."""
    for first, second in ((a, b) for a in sorted(sequences) for b in sorted(sequences) if a < b):
        pair = first, second
        both = [[(group, kind) for group, ranks, kind, *_ in sequences[r] if {*pair} <= {*ranks}] for r in pair]
        if both[0] != both[1]:
            at = next(at for at in range(len(both[0]) + 1) if both[0][at : at + 1] != both[1][at : at + 1])
            groups = {each[at][0] for each in both if at < len(each)}
            one, other = (
                f"{each[at][1]}{f' in group {each[at][0]}' * (len(groups) > 1)}" if at < len(each) else "missing"
                for each in both
            )
            return f"rank {first}'s collective {at + 1} is {one}, and rank {second}'s is {other}"
    return ""
