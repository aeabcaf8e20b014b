"""Which build a run is held to, and the plan under which that build's workers run."""

import re
from dataclasses import replace
from typing import Any

from harness._errors import ConformError
from harness._modes import ON_CPU
from harness._run.environments import stock_interpreter
from harness._run.probe import find_interpreter, probe
from harness._settings import NO_BASELINE, Options, Plan


def is_release(build: str) -> bool:
    return bool(re.fullmatch(r"\d+\.\d+\.\d+", build))


def resolve_baseline(options: Options, tested: dict[str, Any]) -> str | None:
    """A release, the path of an interpreter, or `none`. `tested` is what the build under test said of itself."""
    given = options.baseline
    if options.baseline_preload and given == NO_BASELINE:
        raise ConformError("--baseline none runs no control for --baseline-preload; leave one of them out")
    if given in (None, NO_BASELINE) or is_release(given):
        return given
    if re.fullmatch(r"[\d.]*|nightly", given):
        raise ConformError(
            f"--baseline {given!r} names no fixed build; give a release in full, like 2.16.0, or a Python"
        )
    python = find_interpreter(given, "--baseline")
    same_files = probe(python, "cpu", None, None, control=True)["torch_fingerprint"] == tested["torch_fingerprint"]
    if same_files and not (tested["stock"] or options.preload != options.baseline_preload):
        raise ConformError(
            "--baseline is the build under test, so nothing could be new; give it a release or another build"
        )
    return python


def cpu_plan(plan: Plan) -> Plan:
    """The same build with Gloo on this machine's CPU. A preload may need the device, so it is left out."""
    options = replace(plan.options, nnodes=1, nproc_per_node=None, listen=None)
    place = {"device": "cpu", "device_type": "cpu", "backend": "gloo", "label": "gloo on cpu"}
    modes = list(dict.fromkeys(ON_CPU.get(mode, mode) for mode in plan.modes))
    environment = plan.environment | place
    return replace(
        plan, options=options, device="cpu", backend="gloo", modes=modes, preload=None, environment=environment
    )


def control_plan(plan: Plan, build: str) -> Plan:
    """On this machine alone, without the fixes, and with the baseline's preload in place of the run's."""
    python = stock_interpreter(build, plan.device) if is_release(build) else build
    facts = probe(python, plan.device, plan.options.backend, plan.baseline_preload, control=True)
    options = replace(plan.options, fix=False, nnodes=1, nproc_per_node=None, listen=None)
    environment = plan.environment | facts | {"python": python}
    return replace(
        plan, options=options, python=python, preload=plan.baseline_preload, environment=environment, is_control=True
    )
