"""Settings of glibc's allocator. Elsewhere they do nothing."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_PERTURB = -1, -3, -4, -6
POISON = 0xA5


def keep_freed_memory() -> None:
    """Dynamo fills a buffer of 32 MB for every compile. On fresh pages that is a fifth of a small graph's cost."""
    _set(_M_MMAP_MAX, 0)
    _set(_M_TRIM_THRESHOLD, 96 << 20)


def reuse_large_blocks() -> None:
    """The oracle makes and drops tensors of megabytes. On fresh pages that is a fifth of the time for drawing."""
    _set(_M_MMAP_THRESHOLD, 32 << 20)
    _set(_M_TRIM_THRESHOLD, 96 << 20)


def return_free_pages() -> None:
    """Tensors are aligned, and the holes that they leave are seldom filled again."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def poison_new_memory(byte: int) -> None:
    """A buffer that is read before it is written would else often hold the right values, from the run before.

    0 turns this off.
    """
    _set(_M_PERTURB, byte)


def _set(parameter: int, value: int) -> None:
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(parameter, value)
