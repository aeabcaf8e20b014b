"""`conform doctor`."""

import argparse
import sys

from harness._backends import DEVICES, make_backend
from harness._cache import cache_root
from harness._errors import ConformError
from harness._run.environments import XLA_RELEASE
from harness._run.probe import active_interpreter, compiler_problem, find_interpreter, probe


def main(arguments: argparse.Namespace) -> int:
    python = find_interpreter(arguments.python or active_interpreter())
    print(f"torch {probe(python, 'cpu', None, None)['torch']} at {python}")
    built = sorted((cache_root() / "envs").glob("*/bin/python"))
    xla = [str(path) for path in built if path.parts[-3] in (f"xla-{XLA_RELEASE}", f"tpu-{XLA_RELEASE}")]
    for device in DEVICES:
        chosen = xla[0] if xla and device in ("xla", "tpu") and not arguments.python else python
        try:
            facts = probe(chosen, device, None, None)
        except ConformError as error:
            print(f"no   {device:<9}{error}")
            continue
        backend = make_backend(facts["backend_name"], None)
        extras = [f"{facts['devices']} devices"] * bool(facts["devices"]) + [f"with {chosen}"] * (chosen != python)
        print(
            f"yes  {device:<9}{', '.join([backend.label, *extras])}",
            *backend.notices(facts["devices"]),
            sep=". ",
        )
    problem = compiler_problem()
    print(f"{'no ' if problem else 'yes'}  inductor {problem or 'a C++ compiler is on the path'}")
    if sys.platform != "linux":
        print("Only Linux is tested: elsewhere, workers may outlive a killed driver.")
    print(f"Cached in {cache_root()}: {', '.join(path.parts[-3] for path in built) or 'no environments'}")
    return 0
