"""Decides whether entries account for a failure. Looking like a known fault only makes an entry a suspect."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from harness._families.registry import Families
from harness._families.subject import Subject
from harness._judge.compare import Mismatch
from harness._modes import EAGER, uses_inductor
from harness._patterns import holds
from harness._triage.cures import Cures
from harness._triage.failure import Failure
from harness._triage.known import Entry
from harness._triage.predictions import comes_true
from harness._trials.executor import Executor

# Cures can be chained in any order, and each order ends in much the same case. Past this many, a shrink is cheaper than
# another order or another draft.
_MOST_CURES = 20
_FEW_CALLS = 3  # a graph of so many compiles in about a second


@dataclass(frozen=True)
class Account:
    """`entries` together explain the whole failure. If there are none, `rest` is what their cures leave of it, and
    the `undecided` ones could not tell on this case, though they may on a smaller one."""

    rest: Failure
    entries: tuple[Entry, ...] = ()
    undecided: tuple[Entry, ...] = ()


class Matcher:
    """`stands` says whether an entry's fault is there in this run. A `draft` only groups this run's new findings."""

    def __init__(
        self, executor: Executor, families: Families, stands: Callable[[Entry], bool], is_draft: Callable[[Entry], bool]
    ) -> None:
        self._executor, self._families, self._stands, self._is_draft = executor, families, stands, is_draft
        self._cures = Cures(executor, families)

    def explain(self, failure: Failure, entries: Sequence[Entry]) -> Account:
        self._cures.forget()
        own = [entry for entry in entries if entry.covers_family(failure.subject.family) and not entry.step]
        return self._explain(failure, own)

    def explain_consequence(self, minimal: Failure, entries: Sequence[Entry]) -> Entry | None:
        """A result of the wrong shape makes whatever uses it raise, in words that no entry can foresee.

        So an error belongs to an entry if it needs a call that is broken even when nothing uses its result. An entry
        that mends torch has had a better test already.
        """
        family = self._families[minimal.subject.family]
        alone = family.bare_calls(minimal.subject.case) if minimal.judgement.verdict == "error" else ()
        for subject in family.others(minimal.subject, alone):
            judgement = self._executor.trial(subject, minimal.mode)
            if judgement.verdict == "error" or any(mismatch.misshapen for mismatch in judgement.mismatches):
                unmending = [entry for entry in entries if not entry.patch]
                if found := self.explain(Failure(subject, minimal.mode, judgement), unmending).entries:
                    return found[0]
        return None

    def _explain(self, failure: Failure, entries: Sequence[Entry]) -> Account:
        surrounded = bool(self._families[failure.subject.family].surroundings(failure.subject.case))
        suspects = [e for e in entries if describes(e, failure) or (surrounded and _may_follow(e, failure))]
        spent = self._cures.applied > _MOST_CURES
        suspects = [entry for entry in suspects if self._stands(entry) and not (spent and self._is_draft(entry))]
        first = failure.judgement.mismatches[:1]
        suspects.sort(key=lambda e: (self._is_draft(e), not describes(e, failure), not _excuse([e], failure, first)))
        undecided, leftovers = [], []
        for entry in suspects:
            described = describes(entry, failure)
            # An error is predicted by its words, so a cure that only steps around it adds nothing.
            foretold = described and failure.judgement.verdict in ("error", "graph-break")
            cured = self._cures.apply(entry, failure, patch_only=foretold or not described)
            allies = [e for e in suspects if e is entry or (entry.patch and e.patch == entry.patch)]
            if cured is None:
                known = foretold or self._without_cure(entry, failure)
                if known:
                    return Account(failure, (entry,))
                undecided += [entry] if known is None else []
            elif cured.judgement.is_right:
                if _excuse(allies, failure) and False not in [self._predicts(ally, failure) for ally in allies]:
                    hidden = self._beneath_steps(entry, failure, entries) or self._cut_down(entry, failure, entries)
                    return hidden or Account(failure, (entry,))
            elif _differs(cured, failure):
                leftovers.append((allies, entry, cured))
        rests = []
        for allies, entry, leftover in leftovers:
            inner = self._explain(leftover, [other for other in entries if other is not entry])
            if inner.entries and _excuse([*allies, *inner.entries], failure):
                return Account(failure, (entry, *inner.entries))
            undecided += inner.undecided
            rests += [inner.rest] if not inner.entries and not self._is_draft(entry) else []
            if rests and self._cures.applied > _MOST_CURES:
                break
        return Account(rests[0] if rests else failure, (), tuple(undecided))

    def _beneath_steps(self, entry: Entry, failure: Failure, entries: Sequence[Entry]) -> Account | None:
        """Steps around a call can blind a prediction, and the cure alone would then hide a second fault. So the call
        is tried without them, where that takes no compile. None if nothing new shows there."""
        predictable = entry.predicts and entry.covers_mode(EAGER) and failure.judgement.verdict == "wrong"
        if not predictable or self._predicts(entry, failure):
            return None
        family = self._families[failure.subject.family]
        for subject in family.others(failure.subject, family.without_steps(failure.subject.case)):
            judgement = self._executor.trial(subject, EAGER)
            if judgement.verdict == "wrong" and (new := self._if_new(Failure(subject, EAGER, judgement), entries)):
                return new
        return None

    def _cut_down(self, entry: Entry, failure: Failure, entries: Sequence[Entry]) -> Account | None:
        """A long program may have an entry's traits by chance, and lose another fault's trigger to its cure. So it is
        tried with only the call behind the first wrong value, or a few like it. None if nothing new shows there."""
        whole, wrong = failure.subject, failure.judgement.mismatches
        if not (whole.source.long and wrong) or self._is_draft(entry) or whole.case == entry.witness:
            return None
        family = self._families[whole.family]
        for subject in family.others(
            whole, family.around(whole.case, wrong[0].makers, failure.judgement.outcome.fired)
        ):
            if len(subject.traits) > _FEW_CALLS:
                break
            if (judgement := self._executor.trial(subject, failure.mode, rigour="once")).verdict == "wrong":
                return self._if_new(Failure(subject, failure.mode, judgement), entries)
        return None

    def _if_new(self, failure: Failure, entries: Sequence[Entry]) -> Account | None:
        account = self._explain(failure, entries)
        new = any(map(self._is_draft, account.entries)) or not (account.entries or account.undecided)
        return account if new else None

    def _without_cure(self, entry: Entry, failure: Failure) -> bool | None:
        if entry.has_cure:  # it gave no answer, so nothing is excused; but a wrong prediction rules the entry out
            return False if self._predicts(entry, failure) is False else None
        if self._is_draft(entry):
            return True
        if not _excuse([entry], failure):
            return False
        predicted = self._predicts(entry, failure)
        return predicted if predicted is not None else self._is_minimal_case(entry, failure.subject) or None

    def _predicts(self, entry: Entry, failure: Failure) -> bool | None:
        subject, mode = failure.subject, failure.mode
        name = next((name for glob, name in entry.predicts.items() if fnmatchcase(subject.op, glob)), None)
        if name is None or not entry.covers_mode(mode):
            return None
        return comes_true(name, subject, mode, failure.judgement, self._families[subject.family])

    def _is_minimal_case(self, entry: Entry, subject: Subject) -> bool:
        family, named = self._families[subject.family], [each for each in entry.traits if not each.startswith("!")]
        if entry.family != subject.family:
            return False
        surplus = set(family.essence(subject.case)) - set(family.essence(entry.witness))
        same_length = len(subject.traits) == len(entry.witness.calls)
        return same_length and all(any(holds(pattern, {trait}) for pattern in named) for trait in surplus)


def describes(entry: Entry, failure: Failure) -> bool:
    judgement = failure.judgement
    return (
        judgement.verdict in entry.verdicts
        and _covers(entry, failure)
        and _could_have_acted(entry, failure)
        and (judgement.verdict in ("wrong", "hang", "accepted") or judgement.says(entry.error))
        and (not (entry.symptoms and judgement.symptoms) or not judgement.symptoms.isdisjoint(entry.symptoms))
    )


def _could_have_acted(entry: Entry, failure: Failure) -> bool:
    """A wrong value is not the fault of passes that changed nothing. Only a run under Inductor says which did."""
    subject, judgement = failure.subject, failure.judgement
    if not (subject.source.long and judgement.verdict == "wrong" and uses_inductor(failure.mode)):
        return True
    fired = judgement.outcome.fired.keys()
    idle = {f"pass={name}" for name, _ in subject.source.passes if name not in fired}
    return fired >= set(entry.where) and entry.covers_calls([traits - idle for traits in subject.traits])


def _covers(entry: Entry, failure: Failure) -> bool:
    in_mode = entry.covers_mode(failure.mode) or (failure.judgement.partly_eager and entry.covers_mode(EAGER))
    return in_mode and entry.covers_calls(failure.subject.traits)


def _may_follow(entry: Entry, failure: Failure) -> bool:
    """A fault can break what surrounds its call in ways that no entry foresees: a later step raises, or an eager
    peer is left waiting. Nothing silent is excused this way, and nothing by switching off a pass."""
    if failure.subject.source.long and entry.family == failure.subject.family:
        return False
    return failure.judgement.verdict in ("error", "hang", "crash") and bool(entry.patch) and _covers(entry, failure)


def _excuse(entries: Sequence[Entry], failure: Failure, mismatches: Sequence[Mismatch] | None = None) -> bool:
    """Whether each wrong value is of an entry's kind, and comes from a call that this entry covers."""

    def excuses(entry: Entry, mismatch: Mismatch) -> bool:
        from_result = mismatch.role == "gradient" and "gradient" not in failure.judgement.symptoms
        kind = not entry.symptoms or mismatch.role in entry.symptoms or (from_result and "result" in entry.symptoms)
        calls = entry.covered_calls(failure.subject.traits)
        return kind and (entry.spills or entry.takes_several_calls or not calls.isdisjoint(mismatch.makers))

    wrong = failure.judgement.mismatches if mismatches is None else mismatches
    return all(any(excuses(entry, mismatch) for entry in entries) for mismatch in wrong)


def _differs(cured: Failure, failure: Failure) -> bool:
    """Whether a cure changed anything. Another case that fails alike still counts, being free of this entry."""
    before, after = ((each.subject.id, each.judgement.message, each.judgement.mismatches) for each in (failure, cured))
    same_values = [r["rounds"] for _, r in sorted(failure.judgement.outcome.replies.items())] == [
        r["rounds"] for _, r in sorted(cured.judgement.outcome.replies.items())
    ]
    return before != after or not same_values
