"""Decides which finding a failure belongs to."""

from collections.abc import Callable, Mapping, Sequence

from harness._catalog import Collective
from harness._judge.executor import Executor
from harness._modes import EAGER, uses_inductor
from harness._render.program import Program
from harness._settings import Plan
from harness._triage import identity
from harness._triage.clock import Clock
from harness._triage.failure import Diagnosis, Failure
from harness._triage.known import Entry
from harness._triage.matching import Account, Matcher
from harness._triage.minimizer import OUT_OF_STEP, Minimized, Minimizer


class Triager:
    """`on_new` hears of each new finding once, and `on_known` of every failure that an entry explains."""

    def __init__(
        self,
        plan: Plan,
        executor: Executor,
        catalog: Mapping[str, Collective],
        known: Sequence[Entry],
        witness_fails: Callable[[Entry], bool],
        ladder: Sequence[str],
        clock: Clock,
        on_new: Callable[[Diagnosis], None],
        on_known: Callable[[Entry, Failure], None],
    ) -> None:
        self._plan, self._executor, self.known, self._clock = plan, executor, known, clock
        self._on_new, self._on_known = on_new, on_known
        self.learned: list[Entry] = []  # drafted for this run's new findings, so that each is shrunk once
        self.leads: list[tuple[Program, str]] = []  # for the search to check next
        self._reported: set[str] = set()
        self._cheap_modes = [mode for mode in ladder if mode in (EAGER, "aot_eager", "openxla")]
        self._catalog, self._witness_fails = catalog, witness_fails
        self._matcher = Matcher(executor, catalog, self.stands, self._is_draft)

    def stands(self, entry: Entry) -> bool:
        return self._is_draft(entry) or self._witness_fails(entry)

    def _is_draft(self, entry: Entry) -> bool:
        return not any(entry is known for known in self.known)

    def attribute(self, failure: Failure) -> str:
        account = self._matcher.explain(failure, [*self.known, *self.learned])
        return self._credit(account.entries, failure) if account.entries else self._investigate(account)

    def _credit(self, entries: Sequence[Entry], failure: Failure) -> str:
        """A failure that needs a new finding to explain it belongs to that, whatever else is in it."""
        known = {entry.id for entry in self.known}
        entry = next((entry for entry in entries if entry.id not in known), entries[0])
        if entry in self.known:
            self._on_known(entry, failure)
        return entry.id

    def _investigate(self, account: Account) -> str:
        # Shrinking must not slip into a known fault, but for those that only a smaller case can rule in or out.
        decided = [entry for entry in self.known if entry not in account.undecided]

        def is_known(failure: Failure) -> bool:
            return bool(self._matcher.explain(failure, decided).entries)

        found = Minimizer(self._executor, self._catalog, self._cheap_modes, is_known, self._clock).minimize(
            account.rest
        )
        minimal = found.reduced is not None and not self._clock.out_of_time()
        failure, program = found.failure, found.failure.program
        if account.undecided and (entries := self._matcher.explain(failure, self.known).entries):
            return self._credit(entries, failure)
        if minimal and (cause := self._matcher.explain_consequence(failure, [*self.known, *self.learned])):
            self._learn(cause.id, found, [failure.mode])
            return self._credit([cause], failure)
        name = identity.finding_id(program, failure.mode, failure.judgement.verdict)
        if any(entry.id == name for entry in self.known):
            name += "-unexplained"  # it has a known fault's minimal case, but not its symptoms
        by_mode = {failure.mode: failure.judgement}
        for mode in self._other_modes(failure) if name not in self._reported else ():
            by_mode[mode] = self._executor.repeat(program, mode, found.tries, rigour=failure.rigour)
        modes = [mode for mode, judgement in by_mode.items() if failure.judgement.resembles(judgement)]
        entry = self._learn(name, found, modes) if program.case else None
        if name not in self._reported:
            self._reported.add(name)
            self._clock.findings += 1
            self._on_new(Diagnosis(name, failure, by_mode, found.hit_rate, minimal, entry))
            # A case that one mode cannot take is a likely place for another mode's own fault.
            others = [mode for mode in by_mode if mode in self._cheap_modes and mode not in modes]
            self.leads += [
                (program, mode) for mode in others if program.case and not program.patch and by_mode[mode].is_fault
            ]
        return name

    def _other_modes(self, failure: Failure) -> list[str]:
        modes = [mode for mode in self._plan.modes if mode != failure.mode]
        if (failure.mode, failure.judgement.verdict) == (EAGER, "wrong") and self._clock.short_of_time():
            return [mode for mode in modes if not uses_inductor(mode)]  # each would take a C++ compile
        # A fault from before Inductor owes nothing to its settings.
        return [mode for mode in modes if not (mode.startswith("inductor_") and failure.mode in self._cheap_modes)]

    def _learn(self, name: str, found: Minimized, modes: list[str]) -> Entry:
        def draft(failure: Failure, modes: list[str]) -> Entry:
            torch = self._plan.environment["torch"]
            return identity.draft_entry(name, failure.program, failure.judgement, modes, self._plan.transport, torch)

        entry, as_drawn = draft(found.failure, modes), found.reduced or found.failure
        self.learned += [_with_wider_modes(entry), _with_wider_modes(draft(as_drawn, [as_drawn.mode]))]
        if found.any_operation:
            verdicts = entry.verdicts if "error" in entry.verdicts else list(OUT_OF_STEP)
            self.learned.append(_with_wider_modes(entry).model_copy(update={"ops": ["*"], "verdicts": verdicts}))
        return entry


def _with_wider_modes(entry: Entry) -> Entry:
    """A fault of tracing shows in every compiled mode, tried or not."""
    tracing = any(identity.layer(mode) == "compiled" for mode in entry.modes)
    return entry.model_copy(update={"modes": [*entry.modes, "compiled"]}) if tracing else entry
