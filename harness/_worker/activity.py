"""Tells from a rank's stack whether its time goes to the compiler, which no deadline counts."""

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


class Activity:
    def __init__(self) -> None:
        self._last: list[tuple[str, int]] = []

    def is_compiling(self, frame: FrameType) -> bool:
        """By module name, since a file's path is the user's to choose. Call it at intervals."""
        stack = [(f"{f.f_globals.get('__name__')}.{f.f_code.co_name}", at) for f, at in traceback.walk_stack(frame)]
        moved, self._last = stack != self._last, stack
        for name, _ in stack:  # innermost first
            if name.startswith(_IMPORTER):
                return moved  # also for an import that Dynamo runs
            if name.startswith(_COMPILER) and name != _REPLAYS_A_CUDA_GRAPH:
                return True
        return moved and any(name.startswith(_LAUNCHERS) for name, _ in stack)
