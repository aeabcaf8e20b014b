"""The item that checks a user's own program."""

import time
from dataclasses import replace
from pathlib import Path

from harness._errors import TaskError
from harness._judge.errors import raised
from harness._judge.reference import why_incomparable, with_reference
from harness._judge.verdict import Judgement, as_reported, judge
from harness._modes import EAGER
from harness._render import user_program
from harness._render.program import Program
from harness._run.outcome import Outcome
from harness._session.bench import Bench
from harness._worker.wire import PEER_GONE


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
        program = _with_best_reference(program, stated, eager)
        if problem := why_incomparable(program):
            raise TaskError(f"{path}: {problem}")
        if program.open_ended:
            bench.notice(f"{path.name}: eager does not give `expected`, so gradients and arguments were not compared.")
    elif eager.verdict == "error":
        ranks = tuple(rank for rank, error in raised(eager.outcome).items() if not PEER_GONE.search(error["message"]))
        program = replace(program, must_reject=f"a call that eager rejects ({eager.message})", rejecting=ranks)
    else:  # it hangs or crashes, which is a finding, but leaves nothing to compare with
        return _record(bench, path, program, [(EAGER, eager, 0.0)])
    judged = []
    for mode in bench.plan.modes:
        started = time.monotonic()
        judgement = as_reported(program, mode, bench.executor.trial(program, mode))
        judged.append((mode, judgement, time.monotonic() - started))
    if program.must_reject and all(judgement.verdict == "pass" for _, judgement, _ in judged):
        raise TaskError(f"{path} raises in every mode ({eager.message}); fix it, or give it an `expected`")
    return _record(bench, path, program, judged)


def _record(bench: Bench, path: Path, program: Program, judged: list[tuple[str, Judgement, float]]) -> None:
    for mode, judgement, seconds in judged:
        bench.settle(program, mode, judgement, seconds)
    if unrun := {mode: judgement for mode, judgement, _ in judged if judgement.verdict == "unsupported"}:
        cause = next(iter(unrun.values())).message
        raise TaskError(f"{path} was not checked in {', '.join(unrun)} ({cause}); choose other --modes or a --device")


def _with_best_reference(program: Program, stated: Outcome | None, eager: Judgement) -> Program:
    """Eager is a reference for the rest only if its results are right."""
    if stated:
        results_only = with_reference(program, stated, None)
        if not _returned(eager) or judge(results_only, eager.outcome, (), needs_graph=False).verdict != "pass":
            return results_only
    return with_reference(program, stated, eager.outcome)


def _returned(judgement: Judgement) -> bool:
    """With no reference yet, a program that returns anything is judged wrong."""
    return judgement.verdict in ("pass", "wrong")


def _unusable(bench: Bench, path: Path, judgement: Judgement) -> TaskError:
    if judgement.outcome.oversized:
        return TaskError(f"{path}: {judgement.message}; return less, or use smaller inputs")
    cause = judgement.message.removeprefix("the arguments could not be built: ")
    return TaskError(f"{path} failed on import, or in `inputs` or `expected` ({cause}); fix it for {bench.plan.python}")
