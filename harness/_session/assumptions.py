"""What the harness takes for granted of a backend, each as a trial. One that holds says what it saw."""

import time
from collections.abc import Callable
from typing import Any, Literal

from harness._errors import TaskError
from harness._families.base import Family, Target
from harness._families.collective.case import Call, Case
from harness._families.collective.family import Collectives
from harness._judge.verdict import as_reported
from harness._modes import CUDA_GRAPHS, EAGER
from harness._program.forms import Source
from harness._session.engine import Engine
from harness._store.records import Note
from harness._worker.outcome import Outcome

_PROGRAM = """
import os

def each_round(rank, device):
    yield [torch.ones(2, device=device)]

program = None

def observe(program, rank, device, x):
    dist.all_reduce(x)
    if rank == 0:
        {rank_0}
    dist.all_reduce(x)
    return {{"x": x}}
"""
_STALL = """
def each_round(rank, device):
    yield [torch.ones(2, device=device)]

program = None

def observe(program, rank, device, x):
    started = time.monotonic()
    arrive_late(device, x)
    total = x.sum().item() if device.type == "cuda" else 2
    return {"seconds": time.monotonic() - started, "intact": total == 2}
"""
_HANG_SECONDS = 2.5  # a waiting rank reports its stack within a second
_LEAST_STALL = 0.02


class Differs(Exception):
    pass


def record(engine: Engine, state: Literal["ok", "differs", "note"], text: str) -> None:
    engine.journal.note(Note(kind="examined", text=text, data=state))


def examine(assumption: Callable[[Engine], str | None], engine: Engine) -> None:
    """None is for an assumption that this backend does not make."""
    try:
        if seen := assumption(engine):
            record(engine, "ok", seen)
    except Differs as difference:
        record(engine, "differs", str(difference))
        raise TaskError(f"this machine differs from what conform assumes: {difference}") from None


def require_time(engine: Engine, what: str) -> None:
    if engine.clock.out_of_time():
        raise TaskError(f"the doctor's time ran out before {what}; `conform run --budget` can take longer")


def operations(engine: Engine) -> tuple[Family[Any], list[Target]]:
    """The collectives that the doctor's ranks are enough for."""
    family = engine.families[Collectives.name]
    return family, [target for target in family.targets.values() if target.min_size <= engine.plan.world_sizes[0]]


def require_right_sum(engine: Engine, when: str, mode: str = EAGER) -> None:
    subject = engine.families[Collectives.name].subject(Case((Call("funcol.all_reduce"),), engine.plan.world_sizes[0]))
    judgement = as_reported(subject.expected, mode, engine.executor.trial(subject, mode))
    if judgement.verdict != "pass" or judgement.hangs:
        seen = "misses its first deadline" if judgement.verdict == "pass" else f"is `{judgement.verdict}`"
        raise Differs(f"{when}, a plain all-reduce {seen}" + f" ({judgement.message})" * bool(judgement.message))


def _run(engine: Engine, text: str, patience: float | None = None) -> Outcome:
    return engine.executor.run_once(Source(text, engine.plan.world_sizes[0]), patience or engine.plan.timeout)


def start(engine: Engine) -> str:
    size = engine.plan.world_sizes[0]
    engine.executor.pool.prepare(size)
    engine.executor.pool.refresh()
    started = time.monotonic()
    engine.executor.pool.prepare(size)
    seconds = time.monotonic() - started
    require_right_sum(engine, "on fresh workers")
    return f"fresh workers join in {seconds:.1f} s, and their first all-reduce is right"


def health_check(engine: Engine) -> str | None:
    """A kept group is trusted on this check's word, so it must be able to say both yes and no."""
    if not engine.executor.backend.costly_groups:
        return None
    engine.executor.pool.prepare(engine.plan.world_sizes[0])
    if not engine.executor.pool.group_works():
        engine.executor.pool.refresh()
        raise Differs("the check of a sound group fails or is too slow, so each refusal would cost the workers")
    return "a sound group passes the check that follows an error"


def error(engine: Engine) -> str:
    outcome = _run(engine, _PROGRAM.format(rank_0="raise ValueError('on purpose')"))
    if "on purpose" not in str(outcome.replies.get(0, {}).get("error")):
        raise Differs("an error on rank 0 alone does not reach the driver")
    require_right_sum(engine, "after an error on rank 0 alone")
    return "the workers recover from an error on rank 0 alone"


def crash(engine: Engine) -> str:
    if 3 not in _run(engine, _PROGRAM.format(rank_0="os._exit(3)")).deaths.values():
        raise Differs("the exit code of a worker that dies does not reach the driver")
    require_right_sum(engine, "after a crash")
    return "the workers recover from a crash"


def hang(engine: Engine) -> str:
    require_right_sum(engine, "before a hang")
    outcome = _run(engine, _PROGRAM.format(rank_0="time.sleep(3600)"), _HANG_SECONDS)
    if 0 not in outcome.stuck or "time.sleep(3600)" not in outcome.logs.get(0, ""):
        raise Differs("a rank that hangs is not reported with its stack")
    require_right_sum(engine, "after a hang")
    return "the workers recover from a hang, and its stack is kept"


def flight_recorder(engine: Engine) -> str | None:
    if not engine.executor.backend.has_flight_recorder:
        return None
    log = _run(engine, _PROGRAM.format(rank_0="time.sleep(3600)"), _HANG_SECONDS).logs.get(0, "")
    if "reduce" not in log.partition("Flight recorder")[2]:
        raise Differs("the flight recorder does not show the collectives before a hang")
    return "the flight recorder shows the collectives before a hang"


def late_rank(engine: Engine) -> str | None:
    if engine.executor.backend.cannot_run({"late=yes"}):
        return None
    rounds = [seen for reply in _run(engine, _STALL).replies.values() for seen in reply["rounds"]]
    if len(rounds) < engine.plan.world_sizes[0] or any(seen["intact"] != "True" for seen in rounds):
        raise Differs("holding a rank back fails, or changes its inputs")
    if (seconds := min(float(seen["seconds"]) for seen in rounds)) < _LEAST_STALL:
        raise Differs(f"a late rank is only {1000 * seconds:.0f} ms late, too little for a missing wait to show")
    return f"a late rank is {1000 * seconds:.0f} ms late"


def cuda_graphs(engine: Engine) -> str | None:
    if CUDA_GRAPHS not in engine.plan.modes:
        return None
    require_right_sum(engine, "with CUDA graphs", CUDA_GRAPHS)
    return "an all-reduce is captured in a CUDA graph and replayed"


ALL = (start, health_check, error, crash, hang, flight_recorder, late_rank, cuda_graphs)
