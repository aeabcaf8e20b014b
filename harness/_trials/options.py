"""The options of torch under which a case runs: those of its passes, of --config, and of a cure."""

from pathlib import Path
from typing import Any

from harness._families.subject import Subject
from harness._modes import EAGER, uses_inductor
from harness._passes import OFF, load_passes
from harness._settings import Plan
from harness._worker.wire import Watch


class TorchOptions:
    def __init__(self, plan: Plan) -> None:
        self.passes, self.asked = load_passes(Path(plan.cases)).passes, plan.config
        torch = plan.environment["torch"]
        self.existing = [name for name, each in self.passes.items() if each.exists_on(torch, plan.device)]
        self.watches = {
            name: Watch(functions=each.watch, shows=each.shows, against=each.against)
            for name, each in self.passes.items()
        }

    def config(self, subject: Subject, mode: str) -> dict[str, Any]:
        """A cure overrides --config, and that overrides the case's passes."""
        passes = subject.source.passes if mode != EAGER else ()
        own = {key: value for name, variant in passes for key, value in self.passes[name].settings(variant).items()}
        asked = {name: value for name, value in self.asked.items() if name not in subject.patch.unset}
        return own | asked | dict(subject.patch.config)

    def passes_on(self, subject: Subject, mode: str) -> list[str]:
        chosen = dict(subject.source.passes)
        on = [name for name in self.existing if self.passes[name].by_default and name not in chosen]
        return sorted([*on, *(name for name in chosen if chosen[name] != OFF)]) if uses_inductor(mode) else []
