"""Decides which finding a failure belongs to."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from harness._case import Case
from harness._draw.catalog import Collective
from harness._judge.verdict import Judgement
from harness._modes import EAGER, MODES, uses_inductor
from harness._render.builder import render
from harness._render.choices import Inapplicable
from harness._render.program import Program
from harness._run.executor import Executor
from harness._settings import Plan
from harness._triage import identity, shrink
from harness._triage.known import Entry

_MOST_TRIES = 30
_OUT_OF_STEP = ("hang", "wrong", "crash")  # what ranks that issue different collectives can come to


@dataclass(frozen=True)
class Failure:
    program: Program
    mode: str
    judgement: Judgement


@dataclass(frozen=True)
class Diagnosis:
    """A new finding: its minimal failure, in the first mode that shows it."""

    id: str
    failure: Failure
    by_mode: Mapping[str, Judgement]
    hit_rate: float
    minimal: bool
    entry: Entry | None


def tries_for(hit_rate: float) -> int:
    """Enough runs to miss the fault about once in a hundred times."""
    return 1 if hit_rate >= 1 else math.ceil(math.log(0.01) / math.log(1 - min(hit_rate, 0.5)))


class Triager:
    """`on_new` hears of each new finding once, and `on_known` of every failure that an entry explains."""

    def __init__(
        self,
        plan: Plan,
        executor: Executor,
        catalog: Mapping[str, Collective],
        known: Sequence[Entry],
        ladder: Sequence[str],
        on_new: Callable[[Diagnosis], None],
        on_known: Callable[[Entry, Failure], None],
        out_of_time: Callable[[], bool],
        short_of_time: Callable[[], bool],
    ) -> None:
        self._plan, self._executor, self._catalog, self.known = plan, executor, catalog, known
        self._on_new, self._on_known, self._out_of_time = on_new, on_known, out_of_time
        self._short_of_time = short_of_time
        self.learned: list[Entry] = []  # drafted for this run's new findings, so that each is shrunk once
        self.leads: list[tuple[Program, str]] = []  # for the search to check next
        self._reported: set[str] = set()
        self._cheap_modes = [mode for mode in ladder if mode in (EAGER, "aot_eager", "openxla")]

    def attribute(self, failure: Failure) -> str:
        entry, rest = self._explain(failure, [*self.known, *self.learned])
        if entry is None:
            return self._investigate(rest)
        if entry in self.known:
            self._on_known(entry, failure)
        return entry.id

    def repeat(self, program: Program, mode: str, tries: int, *, confirm: bool = True) -> Judgement:
        """The first fault in so many tries, or else the last judgement."""
        for _ in range(tries - 1):
            if (judgement := self._executor.trial(program, mode, confirm=confirm)).is_fault:
                return judgement
        return self._executor.trial(program, mode, confirm=confirm)

    def _render(self, case: Case) -> Program | None:
        try:
            return render(case, self._catalog)
        except Inapplicable:
            return None

    def _explain(self, failure: Failure, entries: Sequence[Entry]) -> tuple[Entry | None, Failure]:
        """The entry that accounts for a failure, or else the failure with all known triggers taken out."""
        program = failure.program
        for entry in entries if program.case else ():
            if not matches(entry, failure):
                continue
            assert program.case is not None
            # Symptoms that this entry lacks must outlive its trigger, as those of a second fault.
            foreign = failure.judgement.symptoms - set(entry.symptoms) if entry.symptoms else set()
            silent = failure.judgement.verdict in ("wrong", "hang", "crash")
            control = self._render(shrink.without_trigger(program.case, entry.trigger)) if silent else None
            if not entry.trigger or control is None:
                if foreign:
                    continue
                return entry, failure
            if control.id == program.id:
                continue
            judgement = self._executor.trial(control, failure.mode)
            if not foreign <= judgement.symptoms:
                continue
            if not judgement.is_fault:
                return entry, failure
            other, rest = self._explain(Failure(control, failure.mode, judgement), entries)
            return (other and entry), rest
        return None, failure

    def _investigate(self, seen: Failure) -> str:
        self._executor.pool.refresh()
        hit_rate = self._hit_rate(seen)
        tries = min(_MOST_TRIES, tries_for(hit_rate))
        first = failure = self._cheapest(seen, tries)
        reduced, any_operation = None, False
        if failure.program.case and hit_rate > 1 / _MOST_TRIES:
            reduced, failure = self._shrink(failure, tries)
            if general := self._in_typical_operation(failure, tries):
                any_operation, (_, failure) = True, self._shrink(general, tries)
        failure = self._cheapest(failure, tries)
        if failure is not seen and failure.judgement.verdict in ("hang", "crash"):
            confirmed = self.repeat(failure.program, failure.mode, tries)
            if failure.judgement.resembles(confirmed):
                failure = replace(failure, judgement=confirmed)
            else:  # a hasty trial misled the shrinker
                first, failure, reduced, any_operation = seen, seen, None, False
        minimal = reduced is not None and not self._out_of_time()
        program, verdict = failure.program, failure.judgement.verdict
        name = identity.finding_id(program, failure.mode, verdict)
        if any(entry.id == name for entry in self.known):
            name += "-unexplained"  # it has a known fault's minimal case, but not its symptoms
        by_mode = {failure.mode: failure.judgement}
        for mode in self._plan.modes:
            if mode.startswith("inductor_") and failure.mode in self._cheap_modes:
                continue  # a fault from before Inductor owes nothing to its settings
            if uses_inductor(mode) and (failure.mode, verdict) == (EAGER, "wrong") and self._short_of_time():
                continue  # nor does eager's, and it would take a C++ compile to learn more
            if mode not in by_mode and name not in self._reported:
                by_mode[mode] = self.repeat(program, mode, tries, confirm=False)
        modes = [m for m in MODES if m in by_mode and failure.judgement.resembles(by_mode[m])]
        modes = [failure.mode, *(mode for mode in modes if mode != failure.mode)]
        entry = None
        if program.case:
            transport, torch = self._plan.transport, self._plan.environment["torch"]
            entry = identity.draft_entry(name, program, failure.judgement, modes, transport, torch)
            seen_as = identity.draft_entry(
                name, (reduced or failure).program, first.judgement, [first.mode], transport, torch
            )
            self.learned += [_with_wider_modes(each) for each in (entry, seen_as)]
            if any_operation:
                verdicts = entry.verdicts if verdict == "error" else list(_OUT_OF_STEP)
                self.learned.append(_with_wider_modes(entry).model_copy(update={"ops": ["*"], "verdicts": verdicts}))
        if name not in self._reported:
            self._reported.add(name)
            self._on_new(Diagnosis(name, failure, by_mode, hit_rate, minimal, entry))
            # A case that one mode cannot take is a likely place for another mode's own fault.
            for mode in self._cheap_modes:
                if program.case and mode not in modes and mode in by_mode and by_mode[mode].is_fault:
                    self.leads.append((program, mode))
        return name

    def _in_typical_operation(self, failure: Failure, tries: int) -> Failure | None:
        """The same failure with the typical operation in every place, if its cause is not in the operation: an error
        from code that many share, or ranks that fall out of step in a program of several."""
        case, judgement = failure.program.case, failure.judgement
        assert case is not None
        out_of_step = len(case.calls) > 1 and judgement.verdict in _OUT_OF_STEP
        typical = next((op.name for op in self._catalog.values() if op.typical), None)
        if not typical or not (out_of_step or (judgement.verdict == "error" and judgement.where)):
            return None
        program = self._render(replace(case, calls=tuple(replace(call, op=typical) for call in case.calls)))
        if program is None or program.id == failure.program.id:
            return failure if program and out_of_step else None
        found = Failure(program, failure.mode, self.repeat(program, failure.mode, tries, confirm=False))
        other = found.judgement
        same_error = (other.verdict, other.where, other.signature) == ("error", judgement.where, judgement.signature)
        alike = other.verdict in _OUT_OF_STEP if out_of_step else same_error
        return found if alike and not self._explain(found, self.known)[0] else None

    def _hit_rate(self, failure: Failure) -> float:
        """Counts the failure itself, so a wrong value seen once stays a finding."""
        if failure.judgement.verdict == "hang":
            return 1.0  # confirmed already, and each try costs a timeout
        hits = tries = 1
        while tries < (4 if hits == tries else _MOST_TRIES):
            again = self._executor.trial(failure.program, failure.mode, confirm=False)
            hits, tries = hits + failure.judgement.resembles(again), tries + 1
        return hits / tries

    def _cheapest(self, failure: Failure, tries: int) -> Failure:
        costlier = ["inductor"] if failure.mode.startswith("inductor_") and "inductor" in self._plan.modes else []
        for mode in (*self._cheap_modes, *costlier):
            if MODES.index(mode) >= MODES.index(failure.mode):
                break
            cheaper = Failure(failure.program, mode, self.repeat(failure.program, mode, tries, confirm=False))
            if failure.judgement.resembles(cheaper.judgement) and not self._explain(cheaper, self.known)[0]:
                return cheaper
        return failure

    def _shrink(self, failure: Failure, tries: int) -> tuple[Failure, Failure]:
        """The failure with only removals made, and then in its canonical form."""
        tried: dict[str, Failure | None] = {failure.program.id: failure}

        def still_fails(case: Case) -> Program | None:
            program = None if self._out_of_time() else self._render(case)
            if program is None:
                return None
            if program.id not in tried:
                found = Failure(program, failure.mode, self.repeat(program, failure.mode, tries, confirm=False))
                # Slipping into a known fault would lose this one.
                alike = failure.judgement.resembles(found.judgement) and not self._explain(found, self.known)[0]
                tried[program.id] = found if alike else None
            return program if tried[program.id] else None

        smaller = shrink.reduce(failure.program, still_fails)
        reduced, canonical = tried[smaller.id], tried[shrink.canonicalize(smaller, still_fails).id]
        assert reduced and canonical
        return reduced, canonical


def matches(entry: Entry, failure: Failure) -> bool:
    judgement = failure.judgement
    return (
        judgement.verdict in entry.verdicts
        and (entry.covers_mode(failure.mode) or (judgement.partly_eager and entry.covers_mode(EAGER)))
        and entry.covers_calls(failure.program.traits)
        and (judgement.verdict in ("wrong", "hang", "accepted") or bool(re.search(entry.error, judgement.detail)))
        and (not (entry.symptoms and judgement.symptoms) or not judgement.symptoms.isdisjoint(entry.symptoms))
    )


def _with_wider_modes(entry: Entry) -> Entry:
    """A fault of tracing shows in every compiled mode, tried or not."""
    tracing = any(identity.layer(mode) == "compiled" for mode in entry.modes)
    return entry.model_copy(update={"modes": [*entry.modes, "compiled"]}) if tracing else entry
