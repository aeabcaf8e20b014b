"""Switches the compiler's passes and the user's options off, one at a time, to name those that a failure needs."""

from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

from harness._config import as_code
from harness._families.subject import Patch
from harness._judge.verdict import Judgement
from harness._modes import EAGER
from harness._passes import OFF
from harness._store.records import Switch
from harness._trials.executor import Executor
from harness._trials.failure import Failure


@dataclass(frozen=True)
class Culprit:
    patch: Patch  # that switches it off
    switch: Switch

    @property
    def name(self) -> str:
        return self.switch.name


def blame(executor: Executor, failure: Failure, tries: int) -> list[Culprit]:
    """Likeliest first: what was switched on, then what torch has on by default, in the order of passes.toml."""
    subject, judgement, fired = failure.subject, failure.judgement, failure.judgement.outcome.fired

    def without(patch: Patch) -> Judgement:
        patched = replace(subject, patch=subject.patch | patch)
        return executor.repeat(patched, failure.mode, tries, rigour=failure.rigour)

    def is_cured(off: Judgement) -> bool:
        """Without compiled sends, say, the program is right but no longer traces."""
        return off.is_right or (off.verdict == "graph-break" and judgement.verdict != "graph-break")

    def switches(names: list[str]) -> dict[str, Patch]:
        return {name: Patch(config=tuple(executor.options.passes[name].off.items())) for name in names}

    suspects = {name: Patch(unset=(name,)) for name in executor.options.asked}
    if subject.source.long and failure.mode != EAGER:
        suspects |= switches([name for name, variant in subject.source.passes if variant != OFF])
        # A pass that raised has not fired, and a rank that hangs or dies has not said which did.
        ran = fired if fired and judgement.verdict == "wrong" else executor.options.passes_on(subject, "inductor")
        defaults = switches([name for name, each in executor.options.passes.items() if each.by_default and name in ran])
        if len(defaults) < 2 or is_cured(without(reduce(or_, defaults.values()))):
            suspects |= defaults
    verdicts = {name: without(patch) for name, patch in suspects.items()}
    return [
        Culprit(patch, Switch(name=name, off=as_code(patch.config), verdict_off=off.verdict, **fired.get(name, {})))
        for name, patch in suspects.items()
        if is_cured(off := verdicts[name])
    ]
