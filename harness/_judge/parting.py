"""Each rank's collectives side by side, around the point where they part."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from harness._worker.outcome import Outcome
from harness._worker.wire import USERS_LINE

_BEFORE, _AFTER = 2, 2  # collectives shown around it
_MOST_RANKS = 4


@dataclass(frozen=True)
class Parting:
    table: list[str]
    lines: list[str]  # the user's, as file:line


def parting(outcome: Outcome) -> Parting:
    waiting = {rank: _waits_at(outcome, rank) for rank in outcome.stuck}
    notes = [f"rank {rank} waits at {line}" for rank, line in waiting.items() if line]
    if not (found := _first_difference(outcome)):
        return Parting(notes, list(dict.fromkeys(filter(None, waiting.values()))))
    at, sequences = found
    several = len({each[0] for sequence in sequences.values() for each in sequence[at : at + 1]}) > 1
    rows = [["", *(f"rank {rank}" for rank in sequences)]]
    for number in range(max(0, at - _BEFORE), min(at + _AFTER + 1, max(map(len, sequences.values())))):
        cells = [_cell(outcome, rank, sequence, number, several) for rank, sequence in sequences.items()]
        rows.append([f"{'>' if number == at else ' '} {number + 1}", *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines = [sequence[at][3] for sequence in sequences.values() if at < len(sequence)]
    return Parting([*table, *notes], list(dict.fromkeys(filter(None, [*lines, *waiting.values()]))))


def _first_difference(outcome: Outcome) -> tuple[int, dict[int, list[Any]]] | None:
    """Of the first two ranks that differ, and of those others that are in all the groups which these two share."""
    for pair in combinations(sorted(outcome.issued), 2):
        shared = {r: [each for each in issued if {*pair} <= {*each[1]}] for r, issued in sorted(outcome.issued.items())}
        one, other = ([(each[0], each[2]) for each in shared[rank]] for rank in pair)
        if one != other:
            at = next(at for at in range(len(one) + 1) if one[at : at + 1] != other[at : at + 1])
            everywhere = [r for r in shared if all(r in each[1] for rank in pair for each in shared[rank])]
            shown = list(dict.fromkeys([*pair, *everywhere]))[:_MOST_RANKS]
            return at, {rank: shared[rank] for rank in sorted(shown)}
    return None


def _cell(outcome: Outcome, rank: int, sequence: Sequence[Any], number: int, with_group: bool) -> str:
    if number < len(sequence):
        group, _, kind, line = sequence[number]
        return str(kind) + f" in group {group}" * with_group + f" at {line}" * bool(line)
    if number > len(sequence):
        return ""
    if rank in outcome.stuck:
        return "none: it is still waiting"
    return "none: it raised" if outcome.replies.get(rank, {}).get("error") else "none: it finished"


def _waits_at(outcome: Outcome, rank: int) -> str:
    found = re.search(f"^{USERS_LINE}(.+)", outcome.logs.get(rank, ""), re.MULTILINE)
    return found[1] if found else ""
