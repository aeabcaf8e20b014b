"""What a run takes from a stored run.json. Whatever names code has to come from the command line."""

import re
from dataclasses import replace

from harness._backends import DEVICES
from harness._config import parse_setting
from harness._errors import ConformError
from harness._settings import MAX_WORLD_SIZE, Options, shipped_cases
from harness._store.reader import StoredRun


def with_stored_defaults(options: Options, stored: StoredRun) -> tuple[Options, list[str] | None]:
    """Stored cases bring their world sizes and modes. A replay also keeps the run's device and plain switches.

    The modes come apart, since only those that a user types count as asked for.
    """
    settings, device = stored.run.settings, stored_device(stored)
    if options.only:
        found = [f for f in stored.findings() if f.id == options.only]
        sizes = [f.world_size for f in found] or [r.world_size for r in stored.results() if r.case == options.only]
        if not sizes:
            raise ConformError(f"{stored.folder} has no case or finding {options.only}; copy an id from its report")
        options = replace(options, config=options.config or _switches(stored))
        if options.device in (None, device):
            options = replace(options, device=device, backend=options.backend or _backend(stored))
    else:
        sizes = [result.world_size for result in stored.results()]
        if not sizes:
            raise ConformError(f"{stored.folder} holds no results; give --cases-from a run that has some")
    if not options.world_sizes and (wrong := [size for size in sizes if not 0 < size <= MAX_WORLD_SIZE]):
        raise _damaged(stored, f"a world size outside 1 to {MAX_WORLD_SIZE}", wrong[0])
    if not options.cases and settings.get("cases") not in (None, str(shipped_cases())):
        raise needs_flag(stored, "--cases", settings["cases"])
    seed = stored.run.seed if options.seed is None else options.seed
    modes = _listed(stored, "modes") if (options.device or "cpu") == device else None
    return replace(options, world_sizes=options.world_sizes or sorted(set(sizes)), seed=seed), modes


def needs_flag(stored: StoredRun, flag: str, value: object) -> ConformError:
    return ConformError(
        f"{stored.folder} ran with {flag} {value!a:.200}, and a run folder may not name code to run; "
        f"if you trust that, give {flag} yourself"
    )


def stored_device(stored: StoredRun) -> str:
    if (device := stored.run.environment.get("device")) not in DEVICES:
        raise _damaged(stored, "an unknown device", device)
    return str(device)


def _backend(stored: StoredRun) -> str:
    """A repro quotes it."""
    name = stored.run.environment.get("backend", "")
    if not isinstance(name, str) or not re.fullmatch(r"[\w:,.+-]*", name):
        raise _damaged(stored, "a backend that is no name", name)
    return name


def _switches(stored: StoredRun) -> list[str] | None:
    """A lambda is code, and a string may name a program."""
    settings = _listed(stored, "config")
    for text in settings or ():
        try:
            name, value = parse_setting(text)
        except (ValueError, TypeError, RecursionError, MemoryError):
            raise _damaged(stored, "a config that is not NAME=VALUE", text) from None
        if "__" in name or not isinstance(value, int | float):
            raise needs_flag(stored, "--config", text if settings == [text] else settings)
    return settings


def _listed(stored: StoredRun, key: str) -> list[str] | None:
    value = stored.run.settings.get(key)
    if value is not None and not (isinstance(value, list) and all(isinstance(each, str) for each in value)):
        raise _damaged(stored, f"a setting `{key}` that is no list of strings", value)
    return value


def _damaged(stored: StoredRun, what: str, value: object) -> ConformError:
    return ConformError(f"{stored.folder} has {what} ({value!a:.120}); ask for an unedited folder")
