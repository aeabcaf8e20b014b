"""CPU tensors, on Gloo or on a vendor's backend that `--preload` registers."""

from collections.abc import Sequence

from harness._backends.base import C10D, Backend, Capability, warm_compiler
from harness._modes import uses_inductor

_SOURCE = C10D + "ProcessGroupGloo.cpp"
_TABLE = "https://docs.pytorch.org/docs/stable/distributed.html#backends"
COMPLEX_PROMISED = "op=dist.all_*|op=dist.scatter"

ANY_BACKEND = (
    Capability(("reduce=premul_sum",), "PREMUL_SUM exists only on NCCL", None, _TABLE),
    Capability(
        ("kind=complex", "reduce=product"),
        "complex tensors take only SUM and AVG",
        r"does not support .* on complex|Invalid scalar type|[Cc]omplex|Invalid other op value",
        "https://docs.pytorch.org/docs/stable/distributed.html#torch.distributed.ReduceOp",
    ),
)
# Gloo rejects these, but no documentation makes another backend do so. NCCL writes past the end of such an output.
UNCHECKED_OUTPUTS = (
    Capability(
        ("op=dist.all_to_all_single", "invalid=dtype"),
        "only Gloo checks the dtype of an all-to-all's output",
        None,
        C10D + "ProcessGroupNCCL.cpp",
    ),
    Capability(
        ("op=dist.all_gather", "invalid=extra_dim"),
        "only Gloo checks the sizes in a gather's list",
        None,
        C10D + "ProcessGroupNCCL.cpp",
    ),
)
GLOO = (
    *ANY_BACKEND,
    Capability(
        ("dtype=int16", "!op=dist.barrier|op=dist.send|op=dist.isend|op=dist.batch_isend_irecv"),  # sends move bytes
        "Gloo has no int16",
        r"Invalid scalar type",
        _SOURCE,
        always=True,
    ),
    Capability(
        ("kind=complex", f"!{COMPLEX_PROMISED}"),
        "Gloo takes complex tensors only where the function's documentation promises it",
        r"Invalid scalar type",
        _SOURCE,
    ),
    Capability(
        ("reduce=avg",),
        "Gloo averages only floats, and only in newer releases",
        r"Cannot use ReduceOp.AVG with Gloo|result type Float can't be cast",
        _SOURCE,
    ),
    Capability(("op=dist.all_to_all",), "Gloo has no list all-to-all", r"does not support alltoall", _TABLE),
    Capability(
        ("op=dist.gather_into_tensor",), "Gloo has no single-tensor gather", r"does not support gather", _SOURCE
    ),
)
# A vendor's backend has no table, so it is held to the documentation but may say what it lacks.
VENDOR = (
    *ANY_BACKEND,
    *UNCHECKED_OUTPUTS,
    Capability((), "the backend does not implement this", r"NotImplementedError|does not support", _TABLE),
)


class Cpu(Backend):
    device = device_type = "cpu"
    default_name = "gloo"

    def capabilities(self) -> Sequence[Capability]:
        return GLOO if self.name == "gloo" else VENDOR

    def warm(self, modes: Sequence[str]) -> None:
        if any(map(uses_inductor, modes)):
            self.warm_up_error = warm_compiler("inductor")
        else:
            warm_compiler("aot_eager")
