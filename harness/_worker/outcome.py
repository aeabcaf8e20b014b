"""What the ranks recorded of one attempt, before anyone judges it."""

import signal
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Outcome:
    """Every rank is in one of `replies`, `deaths` and `stuck`."""

    replies: dict[int, Any] = field(default_factory=dict)
    deaths: dict[int, int | None] = field(default_factory=dict)  # exit code, negative for a signal
    stuck: list[int] = field(default_factory=list)
    logs: dict[int, str] = field(default_factory=dict)
    issued: dict[int, list[Any]] = field(default_factory=dict)  # by the ranks that have said
    waited: float = 0.0
    suspended: bool = False  # a worker was found stopped by a signal
    spoiled: bool = False  # it cost the workers their lives
    placements: dict[str, str] = field(default_factory=dict)  # that DTensors claimed, once their parts are joined
    parts: dict[int, list[Any]] = field(default_factory=dict)  # by rank, the rounds as they were before that

    @property
    def hit_from_outside(self) -> bool:
        """By a signal that no program sends itself, such as the OOM killer's or a scheduler's."""
        return self.suspended or any(code in (-signal.SIGKILL, -signal.SIGTERM) for code in self.deaths.values())

    @property
    def compiled_anew(self) -> bool:
        return any(reply["compiles"] for reply in self.replies.values())

    @property
    def fired(self) -> dict[str, Any]:
        """By pass, the graph that it changed on the lowest rank."""
        ranks = sorted(self.replies, reverse=True)
        return {name: rewrite for rank in ranks for name, rewrite in self.replies[rank]["fired"].items()}

    @property
    def breaks(self) -> list[str]:
        return list(dict.fromkeys(each for _, reply in sorted(self.replies.items()) for each in reply["breaks"]))

    @property
    def uncompiled(self) -> bool:
        return any(reply["status"] == "uncompiled" for reply in self.replies.values())

    @property
    def unrecorded(self) -> str:
        return max((reply["unrecorded"] for reply in self.replies.values()), default="")

    @property
    def oversized(self) -> bool:
        return any(reply["status"] == "oversized" for reply in self.replies.values())
