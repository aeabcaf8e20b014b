"""The store through which the ranks of one machine meet."""

import time
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

_POLL_SECONDS = 0.0005


class PromptStore(dist.Store):
    """A FileStore without its 10 ms naps, which would be most of what a new group costs.

    It never times out, since the driver owns every deadline.
    """

    def __init__(self, path: str) -> None:
        super().__init__()
        self._file = dist.FileStore(path, -1)

    def set(self, key: str, value: Any) -> None:
        self._file.set(key, value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._file.get(key)

    def add(self, key: str, value: int) -> int:
        return self._file.add(key, value)

    def check(self, keys: Sequence[str]) -> bool:
        return self._file.check(list(keys))

    def wait(self, keys: Sequence[str], timeout: object = None) -> None:
        while not self.check(keys):
            time.sleep(_POLL_SECONDS)

    def clone(self) -> "PromptStore":
        return self
