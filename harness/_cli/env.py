"""`conform env`."""

import argparse

from harness._errors import ConformError
from harness._run.environments import has_tpu, interpreter_for


def main(arguments: argparse.Namespace) -> int:
    if arguments.device == "tpu" and not has_tpu():
        raise ConformError("this machine has no TPU chip; `make conform DEVICE=xla` runs XLA on CPU")
    print(interpreter_for(arguments.torch, arguments.device))
    return 0
