"""Changes torch in a live worker: all the fixes for good, or a known fault's cure for one request."""

from contextlib import ExitStack
from importlib import import_module
from typing import Any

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
                package, _, key = name.partition(".config.")
                self._undo.enter_context(import_module(f"{package}.config").patch(key, value))
        except Exception as error:
            self._undo.close()
            self.problem = f"this torch does not take the cure ({error})"
