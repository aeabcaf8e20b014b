"""Sends one request to every rank, and collects what comes back before the deadline."""

import contextlib
import time
from collections.abc import Mapping
from multiprocessing.connection import Connection, wait
from typing import Any

from harness._interrupt import stop_if_interrupted
from harness._worker import wire
from harness._worker.outcome import Outcome

_COMPILE_SECONDS = 600  # a compile that takes longer is a hang
_GRACE_SECONDS = 0.5  # for the other ranks, once one has failed
_EAGER_GRACE_SECONDS = 0.1  # the same, when that rank's error is the cause and no rank can be compiling
_BEAT_GAP = 0.7  # a rank counts as compiling for this long after it last said so


def ask(workers: Mapping[int, Connection], kind: str, body: Any, patience: float, slowness: float) -> Outcome:
    """`patience` counts only the time in which no rank is compiling."""
    outcome = Outcome(waited=patience)
    pending = {connection: rank for rank, connection in workers.items()}
    for connection in pending:
        with contextlib.suppress(OSError):  # a dead worker shows below, as end of file
            wire.send(connection, kind, body)
    started = time.monotonic()
    deadline, slack = started + patience, patience
    awaited, grace = set(body["awaited"] if kind == "run" else ()), None
    while pending:
        stop_if_interrupted()
        ready = wait(list(pending), max(0.0, min(deadline, started + _COMPILE_SECONDS + patience) - time.monotonic()))
        if not ready:
            break
        for connection in [each for each in pending if each in ready]:
            rank = pending[connection]
            try:
                heard, content = wire.receive(connection)
            except (EOFError, OSError):
                heard, content = "death", None
            if heard == "compiling":
                deadline = time.monotonic() + max(slack, _BEAT_GAP)
            elif heard == "stack":
                outcome.logs[rank] = f"Waiting at:\n{content}"
            elif heard == "issued":
                outcome.issued[rank] = content
            else:
                del pending[connection]
                outcome.logs.pop(rank, None)
                outcome.issued.pop(rank, None)
                if kind == "run" and content and content["issued"] is not None:
                    outcome.issued[rank] = content["issued"]
                (outcome.deaths if heard == "death" else outcome.replies)[rank] = content
                if heard == "death" or (kind == "run" and content["error"]):
                    grace = _grace(body, content) * slowness
                if grace and (outcome.deaths or awaited.isdisjoint(pending.values())):
                    slack = grace
                    deadline = min(deadline, time.monotonic() + slack)
        if time.monotonic() > started + _COMPILE_SECONDS + patience:
            break
    outcome.stuck = sorted(pending.values())
    return outcome


def _grace(request: wire.Request, reply: wire.Reply | None) -> float:
    error = reply and reply["error"]
    settled = error and not request["compile"] and not wire.PEER_GONE.search(error["message"])
    return _EAGER_GRACE_SECONDS if settled else _GRACE_SECONDS
