"""What NCCL's process groups refuse: ProcessGroupNCCL, and the one that replaces it in torch 2.16.

All of it is read from their source. `conform doctor --device cuda --deep` holds it against real GPUs.
"""

from harness._backends.base import C10D, Capability
from harness._backends.gloo import ANY_BACKEND, COMPLEX_PROMISED, UNCHECKED_OUTPUTS

_GROUP = C10D + "ProcessGroupNCCL.cpp"
_NO_SUCH_TYPE = r"Unconvertible NCCL type|not supported for NCCL|Unsupported tensor data type for NCCL"

NCCL = (
    *(capability for capability in ANY_BACKEND if capability.pattern),
    *UNCHECKED_OUTPUTS,
    Capability(("dtype=int16", "!op=dist.barrier"), "NCCL has no int16", _NO_SUCH_TYPE, _GROUP, always=True),
    Capability(
        ("kind=complex", f"!{COMPLEX_PROMISED}"),
        "NCCL takes complex tensors only where the function's documentation promises it",
        _NO_SUCH_TYPE,
        _GROUP,
    ),
    Capability(("kind=float8",), "float8 depends on the build and the GPU", rf"{_NO_SUCH_TYPE}|[Ff]loat8|FP8", _GROUP),
    Capability(
        ("reduce=band|reduce=bor|reduce=bxor",),
        "NCCL has no bitwise ops",
        r"Cannot use ReduceOp.B\w+ with NCCL",
        _GROUP,
        always=True,
    ),
    Capability(("reduce=premul_sum",), "PREMUL_SUM takes only some floats", r"PreMulSum Data type must be", _GROUP),
    Capability(
        ("op=dist.all_gather_coalesced",),
        "NCCL has no list form of it",
        r"does not support allgather_coalesced",
        _GROUP,
    ),
    Capability(("op=dist.gather_into_tensor",), "only newer NCCL groups have it", r"does not support gather", _GROUP),
)
