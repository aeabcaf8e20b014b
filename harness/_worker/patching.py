"""Changes torch in a live worker: all the fixes for good, or a fix and settings for one request."""

from contextlib import ExitStack
from importlib import import_module
from operator import attrgetter
from typing import Any

from harness._config import is_function, split_option
from harness._worker import wire


class Patching:
    def __init__(self) -> None:
        self._current = wire.Patch(fixes=[], config={})
        self._undo = ExitStack()
        self.problem = ""  # why the current patch is not in force
        self.fixes: dict[str, Any] = {"applied": [], "skipped": {}}  # those that stay on

    def apply_all_fixes(self) -> None:
        report = import_module("harness.fixes").apply()
        self.fixes = {"applied": list(report.applied), "skipped": dict(report.skipped)}

    def switch(self, patch: wire.Patch) -> None:
        if patch == self._current:
            return
        self._undo.close()
        self._current, self.problem = patch, ""
        try:
            if patch["fixes"]:
                self._undo.enter_context(import_module("harness.fixes").applied(*patch["fixes"]))
            for name, value in patch["config"].items():
                self._undo.enter_context(_setting(name, value))
        except Exception as error:
            self._undo.close()
            self.problem = f"this torch does not take the {'fix' if patch['fixes'] else 'setting'} ({error})"


def _setting(name: str, value: Any) -> Any:
    module, key = split_option(name)
    config = import_module(module)
    now = attrgetter(key)(config)
    if (
        isinstance(now, bool | int | float | list) and isinstance(value, str) and not name.endswith(".optimize_ddp")
    ):  # any word would count as True
        raise ValueError(f"{name} is {now!r} by default, and {value!r} is a string")
    return config.patch(key, eval(value) if is_function(value) else value)
