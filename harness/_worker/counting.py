"""Counts what the compiler does for a rank, as proof that a compiled mode ran compiled."""

import threading
from collections import Counter
from typing import Any

import torch


class _Tally(threading.local):
    """All threads share the class's counts, so what autograd's thread does counts too. Only a rank that is itself a
    thread gives itself its own."""

    counts: Counter[str] = Counter()  # noqa: RUF012


TALLY = _Tally()


def count_graph_runs() -> None:
    """Count executions of compiled graphs, leaving torch.compile's backend as users get it."""
    from torch._dynamo.output_graph import OutputGraph

    compile_graph = OutputGraph.call_user_compiler

    def counting(*args: Any, **kwargs: Any) -> Any:
        TALLY.counts["compiles"] += 1
        graph = compile_graph(*args, **kwargs)

        def run(*inputs: Any) -> Any:
            TALLY.counts["graphs"] += 1
            return graph(*inputs)

        return run

    OutputGraph.call_user_compiler = counting  # type: ignore[method-assign]


def count_cuda_graph_replays() -> None:
    """Inductor goes without CUDA graphs where it cannot capture, and only logs that."""
    replay = torch.cuda.CUDAGraph.replay

    def counting(graph: torch.cuda.CUDAGraph) -> None:
        TALLY.counts["replays"] += 1
        replay(graph)

    torch.cuda.CUDAGraph.replay = counting  # type: ignore[method-assign, assignment]
