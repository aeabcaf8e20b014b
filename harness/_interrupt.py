"""Ctrl-C and SIGTERM. Python drops an exception raised inside a finalizer or a garbage-collector callback, so the
request is also remembered, and checked wherever a run waits."""

import signal

_requested = False


def catch_signals() -> None:
    global _requested
    _requested = False
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _request)


def ignore_signals() -> None:
    global _requested
    _requested = False
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


def stop_if_interrupted() -> None:
    if _requested:
        raise KeyboardInterrupt


def _request(*_: object) -> None:
    global _requested
    _requested = True
    raise KeyboardInterrupt
