"""Triage of a user's own file: where it fails, and whose fault that is. Nothing is shrunk, and nothing excused."""

from collections.abc import Iterator, Sequence
from typing import Any

from harness._families.files import FileFamily, Trial, probed
from harness._families.subject import Patch
from harness._judge.errors import first_error
from harness._judge.parting import parting
from harness._judge.verdict import Judgement
from harness._known.decision import Decision
from harness._known.entries import Entry
from harness._modes import EAGER
from harness._settings import Plan
from harness._store.errors import by_layer
from harness._store.records import Finding, Rung, Switch
from harness._training.account import departures, ranked, sentence
from harness._triage import identity
from harness._triage.dossier import Dossiers
from harness._triage.remedies import Remedies, Remedy
from harness._trials.failure import Failure

_LIKE_16_BITS = (1e-4, 2e-2)  # relative errors
_RETRIES = 7  # of a failure that did not come back at once


class Inquiry:
    """Into one failure, and those of the other modes that look like it. `finding` is complete at every point."""

    def __init__(
        self, plan: Plan, family: FileFamily[Any], dossiers: Dossiers, failure: Failure, by_mode: dict[str, Judgement]
    ) -> None:
        self._plan, self._family, self._dossiers = plan, family, dossiers
        self.failure, self.by_mode = failure, by_mode
        subject, mode, judgement = failure.subject, failure.mode, failure.judgement
        self._refereed = family.is_refereed(subject, judgement)
        if self._refereed:
            self.id = identity.finding_id(family, subject, mode, judgement.verdict)
            self._title = identity.title(family, subject, mode, judgement.verdict)
        else:
            self.id = identity.as_id(f"{subject.op}-modes-disagree-{judgement.verdict}")
            self._title = f"{subject.op}: eager and {mode} disagree"
        self._seen = judgement  # the run that says most of where
        self._hit_rate = 1.0
        self._switches: list[Switch] = []
        self._remedy: Remedy | None = None
        self._remarks: list[str] = []
        self.cures_tried = False
        self.decision = Decision("new")  # only a shipped file's can be any other

    def locate(self, trial: Trial) -> None:
        subject, mode, judgement = self.failure.subject, self.failure.mode, self.failure.judgement
        if judgement.verdict == "crash" and "SIGABRT" in judgement.message:
            self._seen = probed(subject, "abort", trial, mode)
        if judgement.verdict != "wrong":
            return
        if (watched := self._family.watch(subject, mode, judgement, trial)).verdict == "wrong":
            self._seen = watched
        elif judgement.measures and self._family.examine(subject, mode, trial).verdict == "wrong":
            self._remarks.append("It goes away while modules are watched, so no module is named.")
        else:
            self._hit_rate = 0.5
            hits = sum(self._family.examine(subject, mode, trial).verdict == "wrong" for _ in range(_RETRIES))
            self._hit_rate = (1 + hits) / (2 + _RETRIES)

    def explain(self, trial: Trial, entries: Sequence[Entry]) -> None:
        if self._hit_rate < 1:
            return  # a run that passes would prove nothing
        remedies = Remedies(self._plan, self._family, trial, self.failure)
        for name in self._plan.config:
            if remedies.mended(Patch(unset=(name,))):
                self._switches.append(Switch(name=name, off="", verdict_off="pass"))
        self._remedy = remedies.find(entries, self.by_mode)
        self.cures_tried = bool(entries)

    @property
    def verdicts(self) -> dict[str, Judgement]:
        """By mode, as a cure has shown them to be."""
        return self.by_mode | (self._remedy.verdicts if self._remedy else {})

    def finding(self) -> Finding:
        failure, verdicts, title = self.failure, self.verdicts, self._title
        if remedy := self._remedy:
            title = f"{failure.subject.op} meets a known fault: {remedy.entry.title}"
            if remedy.verdicts:
                mode = next(mode for mode, each in remedy.verdicts.items() if each.is_fault)
                failure = Failure(remedy.referenced, mode, verdicts[mode])
        finding = self._dossiers.of_file(self.id, title, failure, verdicts, self._hit_rate)
        finding.state, finding.control = "old" if self.decision.state == "old" else "new", self.decision.control
        finding.first_layer = failure.mode if self._refereed or remedy else ""
        finding.ladder = [
            Rung(mode=mode, dynamic="static", verdict=each.verdict, same_fault=mode in finding.modes)
            for mode, each in verdicts.items()
            if finding.first_layer and len(verdicts) > 1
        ]
        finding.switches, (places, finding.account) = self._switches, self._places()
        finding.where = list(
            dict.fromkeys([*(remedy.lines if remedy else ()), *places, *(s.name for s in self._switches)])
        )
        finding.errors = by_layer(self._seen.measures)
        finding.upstream, finding.whose = self._whose()
        if remedy:
            entry = remedy.entry
            finding.cause, finding.fix, finding.workaround = entry.cause, entry.fix, entry.workaround
            finding.link, finding.doc, finding.related = entry.report, entry.doc, entry.related
        finding.whose = " ".join([finding.whose, *self._remarks, *_precision_hint(self._seen)])
        return finding

    def _places(self) -> tuple[list[str], list[str]]:
        """Their names, and an account of them."""
        judgement, parted = self.failure.judgement, parting(self._seen.outcome)
        error = first_error(judgement.outcome) if judgement.verdict == "error" else None
        off = ranked(self._seen.measures) if self._seen.measures else ()
        raised = [error["line"]] if error and error["line"] else []
        names = [*(each["name"] for each in off if each["name"]), *raised, *parted.lines]
        # A rank that raises leaves the others waiting, which says nothing unless they were elsewhere.
        table = parted.table if not error or set(parted.lines) - {*raised} else []
        return names, [*map(sentence, off), *(f"it raises at {line}" for line in raised), *table]

    def _whose(self) -> tuple[bool, str]:
        """Whether the evidence points at PyTorch, and what it is."""
        if self._remedy:
            return True, " ".join(self._known_fault(self._remedy))
        uncured = " It goes away with no known fault's fix." * self.cures_tried
        if not self._refereed:
            return False, f"With no `expected` for these values, either mode may be the wrong one.{uncured}"
        eager = self.by_mode.get(EAGER)
        if self.failure.mode == EAGER or (eager and eager.is_fault):
            return False, f"It fails in eager, so look at your own code first, and then at PyTorch's.{uncured}"
        if not (eager and eager.is_right):
            return False, f"Eager was not judged; add it to --modes to see whether the compiler is at fault.{uncured}"
        if "is_compiling" in self.failure.subject.source.text:
            return False, "Eager is right, but the file asks whether it is being compiled, and may differ on purpose."
        if self._plan.preload:
            return False, "Eager is right, so the fault is the compiler's or the --preload file's; try it without."
        return True, f"Eager is right, which points at PyTorch's compiler.{uncured}"

    def _known_fault(self, remedy: Remedy) -> Iterator[str]:
        entry = remedy.entry
        place = f" at {', '.join(remedy.lines)}" if remedy.lines else ""
        yield f"It is PyTorch's fault{place}: it goes away with the fix for {entry.id} in known.toml."
        if right := [mode for mode, each in remedy.verdicts.items() if each.is_right and mode != EAGER]:
            yield f"Eager is the wrong one; {' and '.join(right)} had it right."
        if entry.fix:
            yield f'Remedy: call harness.fixes.apply("{entry.fix}") on every rank.'
        if entry.config:
            yield f"Remedy: set {Patch(config=entry.patch.config)}."
        if entry.workaround and not any(name in entry.workaround for name in entry.config):
            yield f"Workaround: {entry.workaround}"


def _precision_hint(judgement: Judgement) -> Iterator[str]:
    measures = judgement.measures
    worst = (
        max((each["error"] for each in departures(measures) if each["kind"] == "gradient"), default=0)
        if measures
        else 0
    )
    if measures and measures["precision"] == "float32" and _LIKE_16_BITS[0] < worst < _LIKE_16_BITS[1]:
        yield "If the plan computes or reduces in 16 bits on purpose, set `mixed_precision` in the file."
