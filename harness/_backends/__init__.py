"""One module for each kind of device. The driver and the workers both import them, so they import
torch only inside the methods that run in the interpreter under test."""

from harness._backends.base import Backend
from harness._backends.cuda import Cuda, OneGpu
from harness._backends.gloo import Cpu
from harness._backends.xla import Tpu, XlaOnCpu

DEVICES = ("cpu", "cuda", "xla", "tpu")
_KINDS: dict[str, type[Backend]] = {"cpu": Cpu, "cuda": Cuda, "xla": XlaOnCpu, "tpu": Tpu}


def make_backend(device: str, name: str | None) -> Backend:
    """`xla` means XLA on CPU here: the probe turns it into `tpu` where there is one."""
    return OneGpu() if (device, name) == (OneGpu.device, OneGpu.default_name) else _KINDS[device](name)
