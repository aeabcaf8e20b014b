"""Keeps the driver quick at drawing, and small over a long run."""

import gc
import time

from harness._worker import heap

_OBJECTS_PER_COLLECTION = 10_000  # at the default of 700, a tenth of the time for drawing goes to collecting
_TRIM_SECONDS, _COLLECT_SECONDS = 3, 60


class Memory:
    def __init__(self) -> None:
        gc.freeze()
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        heap.reuse_large_blocks()
        self._trimmed = self._collected = time.monotonic()

    def tidy(self) -> None:
        """The collector counts objects, so it would leave a few dead cases with large tensors for minutes."""
        now = time.monotonic()
        if now - self._collected > _COLLECT_SECONDS:
            self._collected = now
            gc.collect()
        if now - self._trimmed > _TRIM_SECONDS:
            self._trimmed = now
            heap.return_free_pages()
