"""Reference fixes for faults in PyTorch's collectives. They import only torch, and change no file."""

from harness.fixes._patching import UnexpectedTorch
from harness.fixes._registry import Report, applied, apply, available, revert

__all__ = ["Report", "UnexpectedTorch", "applied", "apply", "available", "revert"]
