"""Tells from a worker's stacks whether its time goes to the compiler, which no deadline counts, and where it is."""

import sys
import threading
import traceback
from types import FrameType

_COMPILER = (
    "torch._dynamo.convert_frame.",
    "torch._inductor.compile_fx.",
    "torch._inductor.codecache.",
    "harness._worker.kernels._link",
    "triton.compiler.",
    "triton.runtime.build.",
)
_REPLAYS_A_CUDA_GRAPH = "torch._inductor.compile_fx.run"
# These also run the program's own code or launch its kernels, so they can hold a real hang.
_IMPORTER = "importlib."
_LAUNCHERS = ("triton.", "torch._inductor.runtime.", "harness._training.", "harness._worker.training.")
_BACKWARD = "torch.autograd.graph._engine_run_backward"

_Stack = list[tuple[FrameType, int]]  # innermost first, each frame with its line


class Activity:
    """Of the rank that runs on `thread`. Call it from another."""

    def __init__(self, thread: int) -> None:
        self._thread = thread
        self._last: dict[int, list[tuple[str, int]]] = {}

    def is_compiling(self) -> bool:
        """On any thread. Call it at intervals."""
        before, self._last = self._last, {thread: _named(stack) for thread, stack in self._stacks().items()}
        return any(_compiles(stack, moved=stack != before.get(thread)) for thread, stack in self._last.items())

    def stack(self) -> traceback.StackSummary:
        return traceback.StackSummary.extract(reversed(self._stacks()[self._thread]))

    def _stacks(self) -> dict[int, _Stack]:
        """For a GPU, autograd goes on with a backward pass on a thread that Python did not start. Its frames are put
        on top of the rank's, where they are for a CPU."""
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        stacks = {thread: list(traceback.walk_stack(frame)) for thread, frame in frames.items()}
        if _BACKWARD in dict(_named(stacks[self._thread])):
            started = {each.ident for each in threading.enumerate() if not isinstance(each, threading._DummyThread)}
            for thread in stacks.keys() - started - {self._thread}:
                stacks[self._thread][:0] = stacks.pop(thread)
        return stacks


def _named(stack: _Stack) -> list[tuple[str, int]]:
    """By module name, since a file's path is the user's to choose."""
    return [(f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}", line) for frame, line in stack]


def _compiles(stack: list[tuple[str, int]], *, moved: bool) -> bool:
    for name, _ in stack:
        if name.startswith(_IMPORTER):
            return moved  # also for an import that Dynamo runs
        if name.startswith(_COMPILER) and name != _REPLAYS_A_CUDA_GRAPH:
            return True
    return moved and any(name.startswith(_LAUNCHERS) for name, _ in stack)
