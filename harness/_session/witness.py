"""The item that runs a known fault's witness, and says when the fault is gone."""

from harness._known.entries import Entry
from harness._session.engine import Engine
from harness._store.records import Note
from harness._trials.failure import Failure


def run_witness(entry: Entry, engine: Engine) -> list[str]:
    """Gives the modes that it ran in. On a release where the entry does not apply the witness is an ordinary case,
    so a fault that comes back is new."""
    if not engine.known.can_try(entry):
        return []
    torch = engine.plan.environment["torch"]
    expected = entry.is_expected_on(torch)
    tried: list[Failure] = []
    for mode in filter(entry.covers_mode, engine.plan.modes):
        trial, seconds = engine.known.trial(entry, mode)
        tried.append(trial)
        engine.settle(trial.subject, mode, trial.judgement, seconds)
        if trial.judgement.is_fault or trial.judgement.verdict == "unknown" or not entry.applies_to(torch):
            break
    done = [trial.mode for trial in tried]
    # A witness may fail in only one of its entry's modes, so a pass in the others proves nothing.
    everywhere = set(filter(entry.covers_mode, engine.executor.backend.modes)) <= set(done)
    mended = [trial for trial in tried if _is_mended(entry, trial, engine)]
    shown = next((trial for trial in mended if trial.judgement.verdict != "graph-break"), None)
    unchanged = engine.plan.stock_release in entry.seen_on and not engine.plan.options.fix
    if expected and not unchanged and shown and everywhere and len(mended) == len(tried):
        engine.journal.publish(engine.triager.dossiers.known(entry, shown, "fixed"))
    refused = any(trial.judgement.verdict == "unsupported" for trial in tried)
    if expected and not refused and entry in engine.known.in_force and entry.id not in engine.journal.hit:
        engine.journal.note(Note(kind="unmatched", text=entry.id))
    return done


def _is_mended(entry: Entry, trial: Failure, engine: Engine) -> bool:
    """A clear refusal mends a silent fault, on a backend that is known to have had it or under its fix."""
    judgement = trial.judgement
    was_silent = bool(entry.backends) and "error" not in entry.verdicts
    allowed = [each.reason for each in trial.subject.expected.refusals]
    by_fix = entry.fix in engine.executor.pool.applied_fixes() and judgement.reason in allowed
    refused = judgement.verdict == "unsupported" and bool(judgement.detail)
    return judgement.is_right or (refused and (was_silent or by_fix))
