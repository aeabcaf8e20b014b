"""Decides which finding a failure belongs to."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from harness._families.dtensor.audit import Step
from harness._families.registry import Families
from harness._modes import EAGER, uses_inductor
from harness._settings import Plan
from harness._store.records import Finding
from harness._triage import identity
from harness._triage.blame import Culprit, blame
from harness._triage.clock import Clock
from harness._triage.dossier import Dossiers
from harness._triage.failure import Diagnosis, Failure
from harness._triage.known import Entry
from harness._triage.matching import Account, Matcher
from harness._triage.minimizer import OUT_OF_STEP, Minimized, Minimizer
from harness._triage.stepwise import StepTriage
from harness._triage.witnesses import KnownFaults
from harness._trials.executor import Executor

_MOST_FOR_A_PASS = 3  # findings


@dataclass(frozen=True)
class Attribution:
    id: str
    finding: Finding | None = None  # if there is something to say of it that has not been said
    minimal: Sequence[Failure] = ()  # a new finding's case, in each mode that shows it
    leads: Sequence[Failure] = ()  # where that case fails in another way: a likely place for that mode's own fault


class Triager:
    def __init__(
        self,
        plan: Plan,
        executor: Executor,
        families: Families,
        known: KnownFaults,
        clock: Clock,
        say: Callable[[str], None],
    ) -> None:
        self._say, self._announced = say, False
        self._plan, self._executor, self._families, self._known, self._clock = plan, executor, families, known, clock
        self.dossiers = Dossiers(plan, executor, families)
        self._reported: set[str] = set()
        self._blamed: Counter[str] = Counter()
        self._cheap_modes = [mode for mode in executor.backend.ladder if mode in (EAGER, "aot_eager", "openxla")]
        self._matcher = Matcher(executor, families, known.stands, known.is_draft)
        self._steps = StepTriage(plan, executor, known, clock)

    def attribute(self, failure: Failure) -> Attribution:
        audited, self._announced = self._families[failure.subject.family].audited, False
        with self._clock.triage():
            attribution = (audited and self._by_steps(failure)) or self._by_case(failure)
        if self._announced:
            found = attribution.finding
            self._say(
                f"       it is {found.state}: {found.title}" if found else f"       it belongs to {attribution.id}"
            )
        return attribution

    def _announce(self, failure: Failure) -> None:
        """Shrinking may take a minute, and may yet show that the fault is known."""
        judgement, self._announced = failure.judgement, True
        message = " ".join(judgement.message.split())[:200]
        self._say(f"seen   {judgement.verdict:<11} {failure.subject.id} in {failure.mode}, now shrinking: {message}")

    def _by_case(self, failure: Failure) -> Attribution:
        account = self._matcher.explain(failure, [*self._known.in_force, *self._known.drafts])
        return self._credit(account.entries, failure) if account.entries else self._investigate(account)

    def _by_steps(self, seen: Failure) -> Attribution | None:
        """None if no step of DTensor's is seen to go wrong."""
        if not (failure := self._steps.clearest(self._families[seen.subject.family], seen)):
            return None
        owners = self._steps.owners(failure)
        # A worker that is killed during an audit hides the step, and so the entry that has it.
        if not (owners and all(entry for _, entry in owners)):
            owners = self._steps.owners(failure, patient=True)
        entries = [entry for _, entry in owners if entry]
        cured = self._steps.with_fixes(entries, failure)
        # If the fixes of the others mend the case, a step that only rounded another way was taken for a fault.
        unowned = [] if cured and cured.judgement.is_right else [step for step, entry in owners if entry is None]
        unexplained = not owners or (unowned and failure.judgement.verdict != "wrong")
        if unexplained and (cause := self._steps.upstream(failure)):
            return self._credit([cause], seen)
        if unowned:
            return self._investigate_step(unowned[0], failure)
        return (self._beneath(cured) or self._credit(entries, seen)) if entries else None

    def _beneath(self, cured: Failure | None) -> Attribution | None:
        """What a fix leaves, unless that is known too."""
        if not (cured and cured.judgement.is_fault):
            return None
        inner = self._by_steps(cured) or self._by_case(cured)
        if all(inner.id != entry.id for entry in self._known.in_force):
            return inner
        if inner.finding:  # it is not published, so the next case to meet it must be
            self._reported.discard(inner.id)
        return None

    def _investigate_step(self, step: Step, seen: Failure) -> Attribution:
        self._announce(seen)
        diagnosis = self._steps.diagnose(self._families[seen.subject.family], step, seen)
        name, failure = diagnosis.id, diagnosis.failure
        if not self._claim(name):
            return Attribution(name)
        if "aot_eager" in self._plan.modes and not self._clock.short_of_time():
            compiled = self._executor.trial(failure.subject, "aot_eager", rigour="once")
            diagnosis = replace(diagnosis, by_mode={**diagnosis.by_mode, "aot_eager": compiled})
        return Attribution(name, self.dossiers.new(diagnosis, blame=False, thorough=False), [failure])

    def _claim(self, name: str) -> bool:
        """Counts a new finding. False if an earlier case has reported it."""
        if name in self._reported:
            return False
        self._reported.add(name)
        self._clock.findings += 1
        return True

    def _credit(self, entries: Sequence[Entry], failure: Failure) -> Attribution:
        """A failure that needs a new finding to explain it belongs to that, whatever else is in it."""
        known = {entry.id for entry in self._known.in_force}
        entry = next((entry for entry in entries if entry.id not in known), entries[0])
        if self._known.is_draft(entry) or (entry.id in self._reported and failure.subject.case != entry.witness):
            return Attribution(entry.id)
        self._reported.add(entry.id)
        return Attribution(entry.id, self.dossiers.known(entry, failure, "known"))

    def _investigate(self, account: Account) -> Attribution:
        known, family = self._known.in_force, self._families[account.rest.subject.family]
        # Shrinking must not slip into a known fault, but for those that only a smaller case can rule in or out.
        decided = [entry for entry in known if entry not in account.undecided]

        def is_known(failure: Failure) -> bool:
            in_steps = family.audited and any(owner for _, owner in self._steps.owners(failure))
            return in_steps or bool(self._matcher.explain(failure, decided).entries)

        self._announce(account.rest)
        found = Minimizer(self._executor, family, self._cheap_modes, is_known, self._clock).minimize(account.rest)
        minimal = found.reduced is not None and self._clock.may_shrink()
        failure, subject = found.failure, found.failure.subject
        if account.undecided and (entries := self._matcher.explain(failure, known).entries):
            return self._credit(entries, failure)
        if minimal and (cause := self._matcher.explain_consequence(failure, [*known, *self._known.drafts])):
            self._learn(cause.id, found, [failure.mode])
            return self._credit([cause], failure)
        culprits = blame(self._executor, failure, found.tries) if not self._clock.out_of_time() else []
        name = identity.finding_id(family, subject, failure.mode, failure.judgement.verdict, culprits)
        if any(entry.id == name for entry in known):
            name += "-unexplained"  # it has a known fault's minimal case, but not its symptoms
        by_mode = {failure.mode: failure.judgement}
        for mode in self._other_modes(failure) if name not in self._reported else ():
            by_mode[mode] = self._executor.repeat(subject, mode, found.tries, rigour=failure.rigour)
        modes = [mode for mode, judgement in by_mode.items() if failure.judgement.resembles(judgement)]
        entry = self._learn(name, found, modes, culprits)
        if not self._claim(name):
            return Attribution(name)
        diagnosis = Diagnosis(
            name, failure, by_mode, found.hit_rate, minimal, entry, [each.switch for each in culprits]
        )
        thorough = not self._clock.short_of_time()
        layered = not self._clock.out_of_time() and (
            thorough or not (culprits or family.audited)
        )  # a pass says more than a layer
        finding = self.dossiers.new(diagnosis, blame=layered, thorough=thorough)
        tried = [Failure(subject, *each) for each in by_mode.items() if not subject.patch]
        leads = [f for f in tried if f.mode in self._cheap_modes and f.mode not in modes and f.judgement.is_fault]
        return Attribution(name, finding, [each for each in tried if each.mode in finding.modes], leads)

    def _other_modes(self, failure: Failure) -> list[str]:
        modes = [mode for mode in self._plan.modes if mode != failure.mode]
        if (failure.mode, failure.judgement.verdict) == (EAGER, "wrong") and self._clock.short_of_time():
            return [mode for mode in modes if not uses_inductor(mode)]  # each would take a C++ compile
        # A fault from before Inductor owes nothing to its settings, and a long program has settings of its own.
        own_settings = failure.mode in self._cheap_modes or failure.subject.source.long
        return [mode for mode in modes if not (mode.startswith("inductor_") and own_settings)]

    def _learn(self, name: str, found: Minimized, modes: list[str], culprits: Sequence[Culprit] = ()) -> Entry:
        family, as_drawn = self._families[found.failure.subject.family], found.reduced or found.failure
        entry = identity.draft_entry(family, name, found.failure, modes, self._plan, culprits)
        drawn = identity.draft_entry(family, name, as_drawn, [as_drawn.mode], self._plan, culprits)
        self._known.drafts += [_with_wider_modes(entry), _with_wider_modes(drawn)]
        if found.failure.subject.source.long:
            self._known.drafts += self._for_long_programs(entry)
        if family.audited and "error" in entry.verdicts:  # hundreds of operations pass through the same code
            self._known.drafts.append(_with_wider_modes(entry).model_copy(update={"ops": ["*"], "traits": []}))
        if found.any_operation:
            verdicts = entry.verdicts if "error" in entry.verdicts else list(OUT_OF_STEP)
            self._known.drafts.append(_with_wider_modes(entry).model_copy(update={"ops": ["*"], "verdicts": verdicts}))
        return entry

    def _for_long_programs(self, entry: Entry) -> list[Entry]:
        """One fault has many minimal graphs, and each takes a minute to reach. So an error goes by its words and its
        cure, and so do a pass's further faults after its first few."""
        self._blamed.update(entry.where[:1])
        if "error" in entry.verdicts:
            return [entry.model_copy(update={"traits": []})]
        if not entry.where or self._blamed[entry.where[0]] < _MOST_FOR_A_PASS:
            return []
        traits = [trait for trait in entry.traits if trait == f"pass={entry.where[0]}"]
        return [entry.model_copy(update={"traits": traits, "verdicts": list(OUT_OF_STEP), "symptoms": []})]


def _with_wider_modes(entry: Entry) -> Entry:
    """A fault of tracing shows in every compiled mode, tried or not."""
    tracing = any(identity.layer(mode) == "compiled" for mode in entry.modes)
    return entry.model_copy(update={"modes": [*entry.modes, "compiled"]}) if tracing else entry
