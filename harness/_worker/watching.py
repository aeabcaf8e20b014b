"""Sees which of the compiler's passes change a graph, by wrapping the functions that do their work."""

import functools
import re
from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from typing import Any

import torch

from harness._worker import wire

_MOST_TEXT = 20_000  # characters of a pass's graphs


class Watcher:
    def __init__(self) -> None:
        self.fired: dict[str, wire.Rewrite] = {}
        self._watched: set[str] = set()

    def watch(self, watches: Mapping[str, wire.Watch]) -> None:
        """For the next program. A pass whose function this torch lacks is never seen to fire."""
        self.fired = {}
        for name in watches.keys() - self._watched:
            self._watched.add(name)
            for function in watches[name]["functions"]:
                module, _, path = function.partition(":")
                holder, _, attribute = path.rpartition(".")
                try:
                    owner = resolve_name(f"{module}:{holder}")
                    setattr(owner, attribute, self._watching(name, watches[name], getattr(owner, attribute)))
                except (ImportError, AttributeError):
                    continue

    def _watching(self, name: str, watch: wire.Watch, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def watching(*arguments: Any, **keywords: Any) -> Any:
            subject = next(filter(_is_program, arguments), None)
            before = _listing(subject)
            result = function(*arguments, **keywords)
            if watch["against"]:
                plain = keywords | watch["against"]
                before, after = _names(result if plain == keywords else function(*arguments, **plain)), _names(result)
            else:
                after = _listing(result if _is_program(result) else subject)
            if watch["shows"]:
                fired = bool(re.search(watch["shows"], after))
            elif subject is None:
                fired = not (result is False or result == {})  # it has no graph to change, so running is firing
            else:
                fired = _unnamed(before) != _unnamed(after)
            if fired:
                earlier = self.fired.get(name, wire.Rewrite(before="", after=""))
                before, after = (
                    f"{a}\n\n{b}".strip() for a, b in ((earlier["before"], before), (earlier["after"], after))
                )
                self.fired[name] = wire.Rewrite(before=before[:_MOST_TEXT], after=after[:_MOST_TEXT])
            return result

        return watching


def _is_program(value: object) -> bool:
    """An FX graph, or the scheduler's list of nodes."""
    scheduled = isinstance(value, list) and bool(value) and hasattr(value[0], "unmet_dependencies")
    return scheduled or isinstance(value, torch.fx.Graph | torch.fx.GraphModule)


def _listing(program: Any) -> str:
    if isinstance(program, list):
        return "\n".join(map(_scheduled, program))
    return "\n".join(map(_traced, getattr(program, "graph", program).nodes)) if program is not None else ""


def _traced(node: torch.fx.Node) -> str:
    if node.op != "call_function":
        return f"return {node.args[0]}" if node.op == "output" else f"{node.name} = {node.op}"
    arguments = [*map(repr, node.args), *(f"{key}={value!r}" for key, value in node.kwargs.items())]
    target = node.target if isinstance(node.target, torch._ops.OpOverload) else getattr(node.target, "__name__", "")
    return f"{node.name} = {target}({', '.join(arguments)})"


def _scheduled(node: Any) -> str:
    kernel = getattr(node.node, "python_kernel_name", None) or "kernel"
    reads = ", ".join(sorted({each.name for each in node.read_writes.reads}))
    return f"{', '.join(node.get_buffer_names())}: {kernel.removeprefix('torch.ops.')}({reads})"


def _names(nodes: Any) -> str:
    return "\n".join(sorted(map(str, nodes)))


def _unnamed(listing: str) -> str:
    """With each FX node called by its place, since a pass that copies a graph may rename them."""
    places = {name: f"%{at}" for at, name in enumerate(re.findall(r"^(\w+) = ", listing, re.MULTILINE))}
    return re.sub(r"(?<![.\w])\w+\b(?![.(])", lambda word: places.get(word[0], word[0]), listing)
