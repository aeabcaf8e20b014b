"""Other ways to run a user's file, each of which answers one question about it."""

import ctypes
import json
import signal
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map

from harness._training.randomness import first_draw
from harness._worker.user_lines import effects_by_line, innermost
from harness._worker.user_values import defined_memory

Observe = Callable[..., dict[str, Any]]


def drawn(work: Callable[[], object]) -> str:
    """What draws random numbers in it, and where. Empty if nothing does."""
    if not (draw := first_draw(work)):
        return ""
    return draw[0] + (f" at {line}" if (line := innermost(draw[1])) else "")


def _draws(observe: Observe, arguments: Sequence[Any]) -> dict[str, Any]:
    return _answer(drawn(lambda: observe(*arguments)))


def _lines(observe: Observe, arguments: Sequence[Any]) -> dict[str, Any]:
    return _answer(defined_memory(lambda: effects_by_line(lambda: observe(*arguments))))


def _in_float64(observe: Observe, arguments: Sequence[Any]) -> dict[str, Any]:
    def widened(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            return value.detach().double().requires_grad_(value.requires_grad)
        return value.double() if isinstance(value, torch.nn.Module) else value

    return observe(*tree_map(widened, list(arguments)))


def _outliving_an_abort(observe: Observe, arguments: Sequence[Any]) -> dict[str, Any]:
    """Gloo aborts at collectives that do not match. Its thread waits instead, so the rank can say what it issued."""
    library = ctypes.CDLL(None)
    library.signal(signal.SIGABRT, library.pause)
    return observe(*arguments)


def _answer(value: object) -> dict[str, Any]:
    return {"answer": json.dumps(value).encode()}


PROBES: dict[str, Callable[[Observe, Sequence[Any]], dict[str, Any]]] = {
    "": lambda observe, arguments: observe(*arguments),
    "draws": _draws,
    "lines": _lines,
    "float64": _in_float64,
    "abort": _outliving_an_abort,
}


def graph_breaks() -> list[str]:
    """Since Dynamo was last reset: the user's line, where it is known, and the reason."""
    from torch._dynamo.utils import counters, graph_break_reasons

    found = [(innermost(each.user_stack), _in_plain_words(each.reason)) for each in graph_break_reasons]
    found += [("", words) for words in map(_in_plain_words, counters["graph_break"])]
    placed = {words for line, words in found if line}
    return list(
        dict.fromkeys(f"{line}: {words}" if line else words for line, words in found if line or words not in placed)
    )


_KEPT_OUT = "it calls code that is kept out of graphs, as the hooks of DDP and FSDP2 are"
_PLAIN = {
    "torch.compiler.disable": _KEPT_OUT,
    "marked as skipped": _KEPT_OUT,
    "_dynamo.disable()": _KEPT_OUT,
    "class `Logger`": _KEPT_OUT,
    "Data-dependent": "it branches on a tensor's value",
    "generic_jump": "it branches on a tensor's value",
    "Tensor.item": "it reads a tensor's value as a Python number",
    "graph_break()": "it asks for a graph break",
    "`print`": "it prints",
}


def _in_plain_words(reason: str) -> str:
    plain = next((words for sign, words in _PLAIN.items() if sign in reason.partition("Hint:")[0]), "")
    lines = [line.strip().removeprefix("Explanation: ") for line in reason.strip().splitlines()[:2]]
    return plain or (lines or [""])[-1][:200]
