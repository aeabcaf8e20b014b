"""Checks a user's options against this machine and resolves every default, before anything starts."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import psutil
from packaging.version import Version

from harness._backends import make_backend
from harness._backends.base import Backend, Unusable
from harness._errors import ConformError
from harness._modes import MODES, uses_inductor
from harness._run.baseline import resolve_baseline
from harness._run.builds import OLDEST
from harness._run.environments import default_interpreter
from harness._run.machine import compiler_problem
from harness._run.probe import find_interpreter, probe, relevant_variables
from harness._session.stored_settings import with_stored_defaults
from harness._settings import DOCTOR_LIMIT, MAX_WORLD_SIZE, PROFILES, Options, Plan, fresh_seed, shipped_cases
from harness._store.reader import StoredRun
from harness._userfile import read_python
from harness._worker.wire import SECRET_VARIABLE

NEWEST = (2, 16)
_TIMEOUT_SECONDS = 10.0
_BYTES_PER_PROCESS = 500 << 20


def make_plan(options: Options) -> Plan:
    started = time.time()
    stored_modes = None
    if options.cases_from:
        options, stored_modes = with_stored_defaults(options, StoredRun.open(options.cases_from))
    device = options.device or "cpu"
    python = find_interpreter(options.python or default_interpreter(device))
    preload = _preload(options.preload)
    if device in ("xla", "tpu") and options.backend not in (None, "xla"):
        raise ConformError(f"--device {device} has only the xla backend; leave out --backend")
    with ThreadPoolExecutor(1) as waiting:
        probing = waiting.submit(probe, python, device, options.backend, preload)
        if device != "cpu":  # then the probe loads torch, and the driver may as well do so meanwhile
            import_module("torch")
        facts = probing.result()
    backend = _backend(options, facts.pop("device_name"), facts["devices"] * options.nnodes)
    profile = PROFILES[options.profile]
    world_sizes = _world_sizes(options, backend, facts["devices"])
    notices = [*_release_notices(facts["torch"]), *backend.notices(facts["devices"] * options.nnodes)]
    jobs = _jobs(options, backend, max(world_sizes), facts["devices"], notices)
    cases = Path(options.cases).resolve() if options.cases else shipped_cases()
    known = Path(options.known).resolve() if options.known else cases / "known.toml"
    seed = options.seed if options.seed is not None else profile.seed
    environment = {
        **facts,
        "python": python,
        "device": backend.device,
        "backend": backend.name,
        "label": _label(backend, world_sizes),
        "variables": relevant_variables(),
    }
    return Plan(
        options=options,
        python=python,
        device=backend.device,
        backend=backend.name,
        world_sizes=world_sizes,
        modes=_modes(options, backend, stored_modes),
        seed=fresh_seed() if seed is None else seed,
        timeout=options.timeout or _TIMEOUT_SECONDS * backend.slowness,
        budget=options.budget or profile.budget,
        limit=_limit(options),
        pace=backend.pace,
        jobs=jobs,
        cases=str(cases),
        known=str(known) if not options.strict and (options.known or known.exists()) else None,
        preload=preload,
        environment=environment,
        notices=notices,
        started=started,
        baseline=resolve_baseline(options, facts),
        baseline_preload=_preload(options.baseline_preload),
    )


def _backend(options: Options, device: str, devices: int) -> Backend:
    """The doctor, and a search whose world the user has sized, are about the device's own backend."""
    backend = make_backend(device, options.backend)
    sized = options.world_sizes and 1 not in options.world_sizes and not (options.cases_from or options.files)
    return backend if options.backend or options.doctor or sized else backend.by_default(devices)


def _label(backend: Backend, world_sizes: list[int]) -> str:
    """It is in the headline, so it says what has exchanged no data."""
    largest = {backend.at(size).label: size for size in world_sizes}
    return " and ".join(f"{label} with one rank" if size == 1 else label for label, size in largest.items())


def _preload(name: str | None) -> tuple[str, str] | None:
    return (read_python(Path(name)), str(Path(name).resolve())) if name else None


def _limit(options: Options) -> float | None:
    """Only a search has one: a user's own files and stored cases run to the end."""
    if options.files or options.cases_from or options.budget:
        return None
    return DOCTOR_LIMIT if options.doctor else PROFILES[options.profile].limit


def _world_sizes(options: Options, backend: Backend, devices: int) -> list[int]:
    asked = options.world_sizes
    default = (2,) if options.doctor else PROFILES[options.profile].world_sizes
    if options.nnodes > 1:
        if not (options.nproc_per_node and re.fullmatch(r".+:\d{1,5}", options.listen or "")):
            raise ConformError("--nnodes needs --nproc-per-node and --listen HOST:PORT; see docs/backends.md")
        if len(os.environ.get(SECRET_VARIABLE, "")) < 16:
            raise ConformError(f"--nnodes needs a shared secret; set {SECRET_VARIABLE} to 16 or more characters")
        if backend.device_type == "xla":
            raise ConformError("XLA runs on one machine only; leave out --nnodes")
        total = options.nnodes * options.nproc_per_node
        if asked and max(asked) > total:
            raise ConformError(f"world size {max(asked)} exceeds the {total} ranks of these nodes; lower it")
        asked, devices = asked or [total], devices * options.nnodes
    elif options.listen or options.nproc_per_node:
        raise ConformError("--listen and --nproc-per-node are for several machines; add --nnodes, or leave them out")
    if options.files and not asked:
        asked = [backend.world_size_for_files(devices)]
    try:
        sizes = backend.world_sizes(default, asked, devices)
    except Unusable as error:
        raise ConformError(str(error)) from error
    sizes = sizes[-1:] if options.doctor else sizes  # the largest uses every device
    if max(sizes) > MAX_WORLD_SIZE:
        raise ConformError(f"world size {max(sizes)} is past the limit of {MAX_WORLD_SIZE}; lower --world-sizes")
    local = backend.processes(max(sizes)) // options.nnodes
    if local * _BYTES_PER_PROCESS > psutil.virtual_memory().total:
        raise ConformError(
            f"{local} ranks need about {local / 2:.0f} GB, more than this machine has; lower --world-sizes"
        )
    return sizes


def _modes(options: Options, backend: Backend, stored: list[str] | None) -> list[str]:
    more = backend.nightly_modes if options.profile == "nightly" or options.doctor else ()
    modes = options.modes or stored or [*backend.modes, *more]
    if impossible := [mode for mode in modes if not backend.has_mode(mode)]:
        choices = ", ".join(filter(backend.has_mode, MODES))
        raise ConformError(f"mode {impossible[0]} does not exist on {backend.label}; choose from {choices}")
    if any(map(uses_inductor, modes)) and (problem := compiler_problem()):
        raise ConformError(problem)
    return sorted(set(modes), key=MODES.index)


def _release_notices(torch: str) -> list[str]:
    release = Version(torch).release[:2]
    if release < OLDEST:
        raise ConformError(f"torch {torch} is older than 2.8; choose a newer one with --python or TORCH")
    if release > NEWEST:
        return [f"torch {torch} is newer than any release that conform knows; known.toml may be out of date for it."]
    return []


def _jobs(options: Options, backend: Backend, world_size: int, devices: int, notices: list[str]) -> int:
    if options.jobs == "auto":
        by_memory = psutil.virtual_memory().available // ((backend.processes(world_size) + 2) * _BYTES_PER_PROCESS)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        jobs = max(1, min(cores // world_size, by_memory))
    else:
        jobs = max(1, int(options.jobs or 1))
    room = 1 if options.nnodes > 1 else backend.parallel_runs(world_size, devices)
    if room is not None and jobs > room:
        notices.append(f"Running {room} at a time, not {jobs}: parallel runs never share a device or a node.")
        return room
    return jobs
