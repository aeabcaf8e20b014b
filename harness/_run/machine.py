"""Faults of the machine that would otherwise look like faults of torch's compiler."""

import os
import re
import shutil

# By what the failed compile said.
_REMEDIES = {
    r"Python\.h": "install Python's headers (python3-dev or python3-devel)",
    r"Failed to find C compiler|InvalidCxxCompiler|No working C\+\+ compiler": "install gcc and g++, or set CC and CXX",
    r"libcuda|-lcuda": "install the NVIDIA driver's libcuda.so, or point TRITON_LIBCUDA_PATH at its folder",
    r"TritonMissing|working triton": "install the triton that this torch requires",
    r"GPUTooOld|too old": "use a newer GPU or driver",
}


def compiler_problem() -> str:
    compiler = os.environ.get("CXX", "g++")
    if shutil.which(compiler):
        return ""
    return f"Inductor needs a C++ compiler and {compiler} was not found; install g++, set CXX, or drop it from --modes"


def explain_warm_up(error: str) -> str:
    """One line, from the pages that torch raised when it could not compile `x + 1`."""
    lines = [line.strip() for line in error.splitlines() if line.strip()]
    for pattern, remedy in _REMEDIES.items():
        # A compiler's command line names libraries too, and says nothing of what went wrong.
        if said := next((line for line in lines if re.search(pattern, line) and " -I" not in line), ""):
            return _sentence(said, remedy)
    said = next((line for line in lines if re.search(r"\berror: ", line)), lines[0])
    return _sentence(said, "mend the compiler or this torch build")


def _sentence(said: str, remedy: str) -> str:
    return f"Inductor cannot compile x + 1 on this machine ({said[-300:]}); {remedy}, or drop inductor from --modes"
