"""Decides which finding a failure belongs to."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from harness._families.dtensor.audit import Step
from harness._families.registry import Families
from harness._known.decision import Decider, Decision
from harness._known.entries import Entry
from harness._known.faults import KnownFaults
from harness._modes import EAGER, uses_inductor
from harness._run.environments import RELEASES
from harness._settings import Plan
from harness._store.records import Finding, State
from harness._triage import identity, rules
from harness._triage.blame import Culprit, blame
from harness._triage.clock import Clock
from harness._triage.diagnosis import Diagnosis
from harness._triage.dossier import Dossiers
from harness._triage.minimizer import OUT_OF_STEP, Minimized, Minimizer
from harness._trials.executor import Executor
from harness._trials.failure import Failure, tries_for

_MOST_FOR_A_PASS = 3  # findings


@dataclass(frozen=True)
class Attribution:
    id: str | None
    finding: Finding | None = None  # if there is something to say of it that has not been said
    minimal: Sequence[Failure] = ()  # a new finding's case, in each mode that shows it
    leads: Sequence[Failure] = ()  # where that case fails in another way: a likely place for that mode's own fault
    masked: bool = False
    unknown: str = ""  # why the control could not decide


class Triager:
    def __init__(
        self,
        plan: Plan,
        executor: Executor,
        families: Families,
        known: KnownFaults,
        decider: Decider,
        clock: Clock,
        say: Callable[[str], None],
    ) -> None:
        self._plan, self._executor, self._families, self._known, self._clock = plan, executor, families, known, clock
        self._decider, self._matcher, self._say = decider, decider.matcher, say
        self.dossiers = Dossiers(plan, executor, families)
        self._reported: dict[str, State] = {}
        self._blamed: Counter[str] = Counter()
        self._cheap_modes = [mode for mode in executor.backend.ladder if mode in (EAGER, "aot_eager", "openxla")]

    def attribute(self, failure: Failure, carried: Finding | None = None) -> Attribution:
        """`carried` is the finding of an earlier run whose case this is. It keeps its id, and is not shrunk again."""
        with self._clock.triage():
            decision = self._decider.decide(failure)
            if decision.state == "unknown":
                return Attribution(None, unknown=decision.control)
            if decision.entry:
                return self._credit(decision.entry, decision, failure)
            failure, step = self._faulty_step(decision.beneath or failure, decision)
            drafts = () if carried else self._known.drafts[decision.state]
            if draft := next(self._matcher.describing(drafts, failure, step), None):
                return Attribution(draft.id, masked=decision.masked)
            carried = carried if carried and carried.verdict == failure.judgement.verdict else None
            return self._investigate(failure, step, decision, carried)

    def attribute_refusal(self, refusal: Failure) -> Attribution:
        """Only a run of the control could show what a smaller case does there, so it is not shrunk."""
        with self._clock.triage():
            if not (decision := self._decider.decide_refusal(refusal)):
                return Attribution(None)
            if decision.state == "unknown" or not decision.theirs:
                return Attribution(None, unknown=decision.control)
            if entry := decision.entry:
                state: State = "known" if self._known.stands(entry) else "fixed"
                shown = decision.theirs if decision.theirs.judgement.is_fault else refusal
                news = entry.id not in self._reported and self.dossiers.known(entry, shown, state, decision.control)
                self._reported[entry.id] = state
                return Attribution(entry.id, news or None, masked=True)
            name, title = identity.of_refusal(refusal, decision.theirs.judgement)
            if not self._claim(name, decision.state):
                return Attribution(name, masked=decision.masked)
            by_mode = {refusal.mode: refusal.judgement}
            draft = identity.draft_entry(
                self._families[refusal.subject.family], name, refusal, [refusal.mode], self._plan
            )
            entry = draft.model_copy(update={"title": title, "traits": [], "seen_on": []})
            offered = entry if decision.theirs.judgement.is_right else None
            diagnosis = Diagnosis(
                name, decision.state, title, refusal, by_mode, entry=offered, control=decision.control
            )
            return Attribution(name, self.dossiers.new(diagnosis, blame=False, thorough=False), masked=decision.masked)

    def _credit(self, entry: Entry, decision: Decision, failure: Failure) -> Attribution:
        if self._reported.get(entry.id) == "known" and failure.subject.case != entry.witness:
            return Attribution(entry.id, masked=decision.masked)
        self._reported[entry.id] = "known"
        finding = self.dossiers.known(entry, failure, "known", decision.control, self._known.hit_rates.get(entry.id, 1))
        return Attribution(entry.id, finding, masked=decision.masked)

    def _claim(self, name: str, state: State) -> bool:
        """Counts a finding. False if an earlier case has reported it."""
        if name in self._reported:
            return False
        self._reported[name] = state
        self._clock.findings += 1
        return True

    def _faulty_step(self, seen: Failure, decision: Decision) -> tuple[Failure, Step | None]:
        """On DTensors, the first step that goes wrong and is no known one, with the failure that shows it best."""
        audit, owners = self._matcher.owners(seen, self._known.in_force)
        if not audit.steps or (
            audit.failure is not seen and self._decider.decide(audit.failure).state != decision.state
        ):
            return seen, None
        unowned = (step for step, owner in zip(audit.steps, owners, strict=True) if not owner)
        return audit.failure, next(unowned, audit.steps[0])

    def _investigate(
        self, seen: Failure, step: Step | None, decision: Decision, carried: Finding | None
    ) -> Attribution:
        if carried:
            found = Minimized(seen, seen if carried.minimal else None, carried.hit_rate, tries_for(carried.hit_rate))
            return self._report(found, seen, step, decision, carried)
        message = " ".join(seen.judgement.message.split())[:200]
        self._say(f"seen   {seen.judgement.verdict:<11} {seen.subject.id} in {seen.mode}, now shrinking: {message}")
        found, decision = self._shrunk(seen, step, decision)
        if decision.entry:
            attribution = self._credit(decision.entry, decision, found.failure)
        else:
            attribution = self._report(found, seen, step, decision, None)
        news = attribution.finding
        self._say(f"       it is {news.state}: {news.title}" if news else f"       it belongs to {attribution.id}")
        return attribution

    def _shrunk(self, seen: Failure, step: Step | None, decision: Decision) -> tuple[Minimized, Decision]:
        """A new fault must not be lost by shrinking into an old one. But where the control stops at a fault that this
        build no longer has, only a smaller case can show that it has ours too."""
        family, modes = self._families[seen.subject.family], () if step else self._cheap_modes

        def shrunk_on(control: Executor, theirs: Failure) -> Failure:
            return Minimizer(control, family, (), lambda _: False, self._clock).minimize(theirs).failure

        uncovered, decisions = self._decider.uncovers(decision, shrunk_on), {(seen.subject.id, seen.mode): decision}

        def decided(failure: Failure) -> Decision:
            if (key := (failure.subject.id, failure.mode)) not in decisions:
                decisions[key] = self._decider.decide(failure)
            return decisions[key]

        def is_another(failure: Failure) -> bool:
            backends = {self._executor.backend.at(each.subject.world_size) for each in (seen, failure)}
            if len(backends) > 1 or (step and not self._like(step, failure)):
                return True
            return not uncovered and decided(failure).state != decision.state

        found = Minimizer(self._executor, family, modes, is_another, self._clock).minimize(seen)
        final = decided(found.failure)
        if final.state == "unknown":
            return found, decision
        # The case as it was drawn has then been compared with nothing.
        return found, final if final.state == decision.state else replace(final, masked=True)

    def _like(self, step: Step, failure: Failure) -> Step | None:
        """The step of this failure in which the same rule does the same harm."""
        steps = self._matcher.owners(failure, self._known.in_force)[0].steps
        return next((each for each in steps if (each.rule, each.harm) == (step.rule, step.harm)), None)

    def _report(
        self, found: Minimized, seen: Failure, drawn: Step | None, decision: Decision, carried: Finding | None
    ) -> Attribution:
        failure = found.failure
        state: State = "old" if decision.state == "old" else "new"
        subject, family, verdict = failure.subject, self._families[failure.subject.family], failure.judgement.verdict
        minimal = found.reduced is not None and self._clock.may_shrink()
        step = drawn and (self._like(drawn, failure) or drawn)
        culprits = [] if step or self._clock.out_of_time() else blame(self._executor, failure, found.tries)
        where = list(dict.fromkeys([step.op, step.rule])) if step else [each.name for each in culprits]
        name = rules.finding_id(step) if step else identity.finding_id(family, subject, failure.mode, verdict, culprits)
        name = self._free_name(carried.id if carried else name, state)
        by_mode = {failure.mode: failure.judgement}
        for mode in () if name in self._reported else self._other_modes(failure, step, carried):
            by_mode[mode] = self._executor.repeat(subject, mode, found.tries, rigour=failure.rigour)
        modes = [mode for mode, judgement in by_mode.items() if failure.judgement.resembles(judgement)]
        entry = identity.draft_entry(family, name, failure, [EAGER] if step else modes, self._plan, culprits)
        if step and drawn:
            entry = rules.narrowed(entry, step, failure)
            self._known.drafts[state] += [*rules.grouping(entry, step, failure), *rules.grouping(entry, drawn, seen)]
        else:
            self._known.drafts[state] += self._drafts(entry, found, culprits)
        if not self._claim(name, state):
            return Attribution(name, masked=decision.masked)
        if decision.control:  # then it is the control that has the fault, or no release at all
            release = [self._plan.baseline] if state == "old" and self._plan.baseline in RELEASES else []
            entry = entry.model_copy(update={"seen_on": release})
        switches = [each.switch for each in culprits]
        diagnosis = Diagnosis(
            name,
            state,
            entry.title,
            failure,
            by_mode,
            found.hit_rate,
            minimal,
            entry,
            where,
            switches,
            decision.control,
        )
        thorough = not (self._clock.short_of_time() or carried)
        # A pass or a step says more than a layer.
        layered = not (step or carried or self._clock.out_of_time()) and (thorough or not (culprits or family.audited))
        finding = self.dossiers.new(diagnosis, blame=layered, thorough=thorough)
        if carried:
            finding.ladder, finding.first_layer = carried.ladder, carried.first_layer
        tried = [Failure(subject, *each) for each in by_mode.items() if not subject.patch]
        leads = [f for f in tried if f.mode in self._cheap_modes and f.mode not in modes and f.judgement.is_fault]
        shown = [each for each in tried if each.mode in finding.modes and not (carried and each.mode == failure.mode)]
        return Attribution(name, finding, shown, leads, decision.masked)

    def _free_name(self, name: str, state: State) -> str:
        """Two faults may have one minimal case: a new one beneath a known or an old one."""
        if any(entry.id == name for entry in self._known.entries):
            name += "-unexplained"
        return name if self._reported.get(name, state) == state else f"{name}-{state}"

    def _other_modes(self, failure: Failure, step: Step | None, carried: Finding | None) -> list[str]:
        modes = [mode for mode in self._plan.modes if mode != failure.mode]
        if step or carried:
            return [mode for mode in modes if mode == "aot_eager" and not self._clock.short_of_time()]
        if (failure.mode, failure.judgement.verdict) == (EAGER, "wrong") and self._clock.short_of_time():
            return [mode for mode in modes if not uses_inductor(mode)]  # each would take a C++ compile
        # A fault from before Inductor owes nothing to its settings, and a long program has settings of its own.
        own_settings = failure.mode in self._cheap_modes or failure.subject.source.long
        return [mode for mode in modes if not (mode.startswith("inductor_") and own_settings)]

    def _drafts(self, entry: Entry, found: Minimized, culprits: Sequence[Culprit]) -> list[Entry]:
        """Entries by which this run's later failures join the finding."""
        family, as_drawn = self._families[found.failure.subject.family], found.reduced or found.failure
        drawn = identity.draft_entry(family, entry.id, as_drawn, [as_drawn.mode], self._plan, culprits)
        drafts = [_with_wider_modes(entry), _with_wider_modes(drawn)]
        if found.failure.subject.source.long:
            drafts += self._for_long_programs(entry)
        if family.audited and "error" in entry.verdicts:  # hundreds of operations pass through the same code
            drafts.append(drafts[0].model_copy(update={"ops": ["*"], "traits": []}))
        if found.any_operation:
            verdicts = entry.verdicts if "error" in entry.verdicts else list(OUT_OF_STEP)
            drafts.append(drafts[0].model_copy(update={"ops": ["*"], "verdicts": verdicts}))
        return drafts

    def _for_long_programs(self, entry: Entry) -> list[Entry]:
        """One fault has many minimal graphs, and each takes a minute to reach. So an error goes by its words and the
        setting that it needs, and so do a pass's further faults after its first few."""
        self._blamed.update(entry.where[:1])
        if "error" in entry.verdicts:
            return [entry.model_copy(update={"traits": []})]
        if not entry.where or self._blamed[entry.where[0]] < _MOST_FOR_A_PASS:
            return []
        traits = [trait for trait in entry.traits if trait == f"pass={entry.where[0]}"]
        return [entry.model_copy(update={"traits": traits, "verdicts": list(OUT_OF_STEP)})]


def _with_wider_modes(entry: Entry) -> Entry:
    """A fault of tracing shows in every compiled mode, tried or not."""
    tracing = any(identity.layer(mode) == "compiled" for mode in entry.modes)
    return entry.model_copy(update={"modes": [*entry.modes, "compiled"]}) if tracing else entry
