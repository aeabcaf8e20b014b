"""A pool's private folder. A killed driver cannot remove its own, so the next one does."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from pathlib import Path

from harness._errors import ConformError

_PREFIX = "conform-pool-"
_SOCKET_PATH_LIMIT = 70  # of about 108 bytes, leaving room for the folder and file names
_LOCKED_WITHIN_SECONDS = 60


class Scratch:
    def __init__(self) -> None:
        try:
            parent = Path(tempfile.gettempdir() if len(tempfile.gettempdir()) < _SOCKET_PATH_LIMIT else "/tmp")
            _remove_abandoned(parent)
            self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))  # mode 0700
        except OSError as error:
            raise ConformError(f"cannot make a temporary folder ({error}); free some space or set TMPDIR") from error
        self._lock = os.open(self.path, os.O_RDONLY)
        with contextlib.suppress(OSError):  # without locks, no folder counts as abandoned either
            fcntl.flock(self._lock, fcntl.LOCK_EX)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._lock)


def _remove_abandoned(parent: Path) -> None:
    for path in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            status = path.lstat()
            if status.st_uid == os.getuid() and status.st_mtime < time.time() - _LOCKED_WITHIN_SECONDS:
                stack.callback(os.close, handle := os.open(path, os.O_RDONLY))
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path)
