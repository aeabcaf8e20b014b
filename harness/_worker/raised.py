"""Describes an exception in terms that mean the same under any Python."""

import sys
import traceback
from pathlib import Path

from harness._worker import wire
from harness._worker.user_lines import innermost

# Frames that every call passes through, and so say nothing about where it failed.
_PLUMBING = ("_ops.py", "c10d_logger.py", "typing_extensions.py", "eval_frame.py", "external_utils.py")


def describe(error: BaseException) -> wire.Raised:
    frames, root = _frames(error), _root(error)
    inside, root_frames = _in_torch(frames), _frames(root)
    # From Python 3.12 a comprehension has no frame.
    functions = [frame.name for frame in _in_torch(root_frames) if not frame.name.startswith("<")]
    statement = (root_frames[-1].line or "") if root_frames else ""
    torchs_words = isinstance(root, RuntimeError) or statement.startswith(("raise ", "assert "))
    classes = {cls.__name__ for cls in type(error).__mro__}
    function = functions[-1] if functions else "the program"
    own_line = next((frame.lineno for frame in reversed(frames) if frame.filename == wire.CASE_FILE), 0)
    return {
        "type": type(error).__name__,
        "message": str(error)[:6000] or (frames[-1].line or ""),
        "where": f"{Path(inside[-1].filename).name}:{inside[-1].name}" if inside else "",
        "origin": f"{type(root).__name__} in {function}",
        "worded_by": "" if torchs_words else "{}.{}".format(*sys.version_info),
        "line": innermost(frames),
        "step": f"{own_line}" if root is error else f"{own_line} {function}",
        "traceback": "".join(traceback.format_exception(error))[-6000:],
        "from_tracing": bool(classes & {"Unsupported", "UserError"}),
    }


def _root(error: BaseException) -> BaseException:
    """Dynamo's own errors come with the stack of the code that it traced, which says more than their causes do."""
    inner = getattr(error, "inner_exception", None) or (None if hasattr(error, "real_stack") else error.__cause__)
    return _root(inner) if isinstance(inner, BaseException) and inner is not error else error


def _frames(error: BaseException) -> list[traceback.FrameSummary]:
    return list(getattr(error, "real_stack", None) or traceback.extract_tb(error.__traceback__))


def _in_torch(frames: list[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    return [frame for frame in frames if "/torch" in frame.filename and not frame.filename.endswith(_PLUMBING)]
