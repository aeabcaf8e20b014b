"""What an item does when it is not a search: run a witness, or check a user's program."""

import time
from dataclasses import replace
from pathlib import Path

from harness._errors import ConformError
from harness._judge.reference import with_reference
from harness._judge.verdict import Judgement
from harness._modes import EAGER
from harness._render import user_program
from harness._render.builder import render
from harness._render.program import Program
from harness._session.bench import Bench
from harness._store.records import Note
from harness._triage.failure import Failure, tries_for
from harness._triage.known import Entry
from harness._triage.matching import matches


def run_witness(entry: Entry, program: Program, bench: Bench) -> list[str]:
    """Gives the modes that it ran in. Outside an entry's releases the witness is an ordinary case, so a
    fault that comes back is new."""
    if program.world_size not in bench.plan.world_sizes and bench.plan.device == "tpu":
        program = render(replace(entry.witness, world_size=bench.plan.world_sizes[0]), bench.catalog)
    if bench.executor.cannot_run(program):
        return []
    done = []
    excused = entry in bench.triager.known
    passed: Failure | None = None
    for mode in filter(entry.covers_mode, bench.plan.modes):
        done.append(mode)
        started = time.monotonic()
        judgement = bench.executor.repeat(program, mode, tries_for(entry.hit_rate), rigour="once")
        expected = excused and matches(entry, Failure(program, mode, judgement))
        if judgement.verdict in ("hang", "crash", "unknown") and not expected:
            judgement = bench.executor.repeat(program, mode, tries_for(entry.hit_rate))
        bench.settle(program, mode, judgement, time.monotonic() - started)
        if judgement.is_fault or judgement.verdict == "unknown" or not bench.in_range(entry):
            passed = None
            break
        # A clear refusal mends a silent fault, on a backend that is known to have had it or under its fix.
        was_silent = entry.backends and "error" not in entry.verdicts
        by_fix = entry.fix in bench.applied_fixes and judgement.message in [each.reason for each in program.refusals]
        refused_now = judgement.detail and (was_silent or by_fix)
        if judgement.verdict == "unsupported" and not refused_now:
            return done
        if judgement.verdict != "graph-break":
            passed = passed or Failure(program, mode, judgement)
    # A witness may fail in only one of its entry's modes, so a pass in the others proves nothing.
    if passed and set(filter(entry.covers_mode, bench.backend.modes)) <= set(done):
        bench.publish(bench.dossiers.known(entry, passed, "fixed"))
    if excused and entry.id not in bench.hit:
        bench.note(Note(kind="unmatched", text=entry.id))
    return done


def check_file(path: Path, source: str, world_size: int, bench: Bench) -> None:
    program = user_program.unjudged(path, source, world_size)
    stated = None
    if expectation := user_program.expectation_program(program):
        evaluated = bench.executor.trial(expectation, EAGER)
        if not _returned(evaluated):
            raise _unusable(bench, path, evaluated)
        stated = evaluated.outcome
    eager = bench.executor.trial(program, EAGER)
    if eager.verdict == "unknown":
        raise _unusable(bench, path, eager)
    if stated or _returned(eager):
        program = with_reference(program, stated, eager.outcome if _returned(eager) else None)
    elif eager.verdict == "error":
        program = replace(program, must_reject=f"a call that eager rejects ({eager.message})")
    else:  # it hangs or crashes, which is a finding, but leaves nothing to compare with
        bench.settle(program, EAGER, eager, 0.0)
        return
    judged = []
    for mode in bench.plan.modes:
        started = time.monotonic()
        judged.append((mode, bench.executor.trial(program, mode), time.monotonic() - started))
    if program.must_reject and all(judgement.verdict == "pass" for _, judgement, _ in judged):
        raise TaskError(f"{path} raises in every mode ({eager.message}); fix it, or give it an `expected`")
    for mode, judgement, seconds in judged:
        bench.settle(program, mode, judgement, seconds)


class TaskError(ConformError):
    """Bad input that spoils one item. The others still run."""


def _returned(judgement: Judgement) -> bool:
    """With no reference yet, a program that returns anything is judged wrong."""
    return judgement.verdict in ("pass", "wrong")


def _unusable(bench: Bench, path: Path, judgement: Judgement) -> TaskError:
    if judgement.outcome.oversized:
        return TaskError(f"{path}: {judgement.message}; return less, or use smaller inputs")
    cause = judgement.message.removeprefix("the arguments could not be built: ")
    return TaskError(f"{path} failed on import, or in `inputs` or `expected` ({cause}); fix it for {bench.plan.python}")
