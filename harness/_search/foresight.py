"""What can be told of a case before it runs: that a known fault or a refusal will stop it."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

from harness._families.base import Target
from harness._families.registry import FAMILIES, Families
from harness._families.subject import Subject
from harness._judge.verdict import Judgement
from harness._known.entries import Entry
from harness._known.faults import KnownFaults
from harness._known.matcher import selects
from harness._passes import OFF, ON
from harness._search.refusals import Refusals, has_subgroup, is_lopsided
from harness._settings import Plan
from harness._trials.executor import Executor


class Foresight:
    def __init__(self, plan: Plan, executor: Executor, families: Families, known: KnownFaults) -> None:
        self._plan, self._executor, self._backend, self._known = plan, executor, executor.backend, known
        collectives = [family for family in families.values() if not family.audited]
        self._targets = {op: target for family in collectives for op, target in family.targets.items()}
        self._refusals: dict[str, Refusals] = {}  # by backend
        self._spoiling: set[str] = set()  # findings whose errors have cost the workers
        self._functions: dict[str, bool] = {}
        self.passes = executor.options.passes

    def learn(self, subject: Subject, judgement: Judgement, finding: str | None) -> None:
        if finding and judgement.outcome.spoiled:
            self._spoiling.add(finding)
        elif not finding and self._backend.costly_groups and subject.op in self._targets:
            self.refusals(subject.world_size).learn(subject, judgement)

    def refusals(self, world_size: int) -> Refusals:
        if (name := self._backend.at(world_size).name) not in self._refusals:
            self._refusals[name] = Refusals(self._targets, partial(self._executor.tabled_refusals, world_size))
        return self._refusals[name]

    def can_reach(self, target: Target, world_size: int) -> bool:
        """False for an operation that this torch lacks or this backend cannot run."""
        runnable = not self._backend.at(world_size).cannot_run({f"op={target.op}"})
        return runnable and (not target.function or self.has_function(target.function))

    def has_function(self, name: str) -> bool:
        if name not in self._functions:
            self._functions[name] = self._executor.has_function(name, self._world_size())
        return self._functions[name]

    @cached_property
    def available_passes(self) -> dict[str, list[str]]:
        """With the variants that this torch has. Those that are on by default stay on, whichever are asked for."""
        asked, found = self._plan.options.passes, {}
        for name, each in self.passes.items():
            if each.by_default or (name in asked if asked else not each.asked_only):
                variants = [OFF] if each.by_default else [ON, *each.variants]
                found[name] = [v for v in variants if self._executor.has_pass(name, v, self._world_size())]
        return {name: variants for name, variants in found.items() if variants}

    def risks(self, subject: Subject, mode: str) -> set[str]:
        """The ids of the faults that it may meet."""
        return {entry.id for entry in self._predicted(subject, mode, ("wrong", "error", "hang", "crash"))}

    def _world_size(self) -> int:
        return self._executor.pool.world_size or self._plan.world_sizes[0]

    def left_to_witness(self, subject: Subject, mode: str) -> Entry | None:
        """A known fault that would cost the workers."""
        if entry := next(self._foreseen(subject, mode, ("hang", "crash")), None):
            return entry
        # In a subgroup, an error may depend on which member a rank is.
        errors = self._foreseen(subject, mode, ("error",)) if self._backend.costly_groups else ()
        return next(
            (e for e in errors if e.id in self._spoiling or is_lopsided(subject) or has_subgroup(subject)), None
        )

    def obstacle(self, subject: Subject, mode: str) -> str:
        """What a compile would probably be spent on, if anything."""
        backend = self._backend.at(subject.world_size)
        if any(map(backend.surely_refuses, subject.traits)) or self._executor.cannot_run(subject):
            return "the backend does not take it"
        if not subject.source.traceable and self._targets[subject.op].traced:
            return "Dynamo does not trace it"
        entry = next(self._foreseen(subject, mode, ("error", "hang", "crash", "graph-break")), None)
        return f"stops at {entry.id}" if entry else ""

    def _foreseen(self, subject: Subject, mode: str, verdicts: Sequence[str]) -> Iterator[Entry]:
        """A pass's fault shows in few of the graphs that its entry covers, so it is no reason to leave one out."""
        predicted = self._predicted(subject, mode, verdicts)
        return (entry for entry in predicted if not (subject.source.long and entry.family == subject.family))

    def _predicted(self, subject: Subject, mode: str, verdicts: Sequence[str]) -> Iterator[Entry]:
        # With a budget the cases differ from run to run anyway, so this run's own findings may steer too. An old
        # one must not keep a case from running that could show a regression.
        old = self._known.drafts["old"] if self._plan.is_its_own_baseline else []
        drafts = [*self._known.drafts["new"], *old] if self._plan.budget else []
        for at, entry in enumerate([*self._known.in_force, *drafts]):
            if (
                not FAMILIES[entry.family].audited  # only a run shows which steps a case takes
                and not set(verdicts).isdisjoint(entry.bare_verdicts)
                and self._known.is_on_its_backend(entry, subject.world_size)
                and selects(entry, subject, mode, partly_eager=subject.source.runs_eager_code)
                and (at >= len(self._known.in_force) or self._known.stands(entry))
            ):
                yield entry
