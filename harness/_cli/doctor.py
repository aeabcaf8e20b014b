"""`conform doctor`."""

import argparse
import sys
from dataclasses import replace

from harness._backends import DEVICES, make_backend
from harness._cache import cache_root
from harness._cli.options import to_options
from harness._errors import ConformError
from harness._run.builds import DEFAULT_RELEASE
from harness._run.environments import XLA_RELEASE
from harness._run.machine import compiler_problem
from harness._run.probe import active_interpreter, find_interpreter, probe


def main(arguments: argparse.Namespace) -> int:
    if arguments.deep:
        from harness._cli.run import run

        return run(replace(to_options(arguments), doctor=True))
    deep = ("backend", "preload", "baseline", "baseline_preload", "out")
    if flag := next((name for name in deep if getattr(arguments, name)), None):
        raise ConformError(f"--{flag.replace('_', '-')} is for a deep examination; add --deep, or leave it out")
    return _list(arguments)


def _list(arguments: argparse.Namespace) -> int:
    python = find_interpreter(arguments.python or active_interpreter())
    torch = probe(python, "cpu", None, None)["torch"]
    print(f"torch {torch} at {python}")
    built = sorted((cache_root() / "envs").glob("*/bin/python"))
    xla = [str(path) for path in built if path.parts[-3] in (f"xla-{XLA_RELEASE}", f"tpu-{XLA_RELEASE}")]
    cuda = [str(path) for path in built if path.parts[-3] == f"torch-{DEFAULT_RELEASE}" and "+cpu" in torch]
    ours = {"xla": xla, "tpu": xla, "cuda": cuda}
    for device in [arguments.device] if arguments.device else DEVICES:
        chosen = python if arguments.python else next(iter(ours.get(device, [])), python)
        try:
            facts = probe(chosen, device, None, None)
        except ConformError as error:
            print(f"no   {device:<9}{error}")
            continue
        backend = make_backend(facts["device_name"], None)
        notices = backend.by_default(facts["devices"]).notices(facts["devices"])[:1]
        extras = [f"{facts['devices']} devices"] * bool(facts["devices"]) + [f"with {chosen}"] * (chosen != python)
        print(f"yes  {device:<9}{', '.join([backend.label, *extras])}", *notices, sep=". ")
    problem = compiler_problem()
    print(f"{'no ' if problem else 'yes'}  inductor {problem or 'a C++ compiler is on the path'}")
    if sys.platform != "linux":
        print("Only Linux is tested: elsewhere, workers may outlive a killed driver.")
    print(f"Cached in {cache_root()}: {', '.join(path.parts[-3] for path in built) or 'no environments'}")
    return 0
