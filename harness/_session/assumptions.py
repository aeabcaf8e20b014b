"""What the harness takes for granted of a backend, each as a trial. One that holds says what it saw."""

import time
from collections.abc import Callable
from typing import Literal

from harness._case import Call, Case
from harness._errors import TaskError
from harness._judge.verdict import as_reported
from harness._modes import CUDA_GRAPHS, EAGER
from harness._render.builder import render
from harness._render.program import Program
from harness._run.outcome import Outcome
from harness._session.bench import Bench
from harness._store.records import Note

_PROGRAM = """
import os

def each_call(rank, device):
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
def each_call(rank, device):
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


def record(bench: Bench, state: Literal["ok", "differs", "note"], text: str) -> None:
    bench.note(Note(kind="examined", text=text, data=state))


def examine(assumption: Callable[[Bench], str | None], bench: Bench) -> None:
    """None is for an assumption that this backend does not make."""
    try:
        if seen := assumption(bench):
            record(bench, "ok", seen)
    except Differs as difference:
        record(bench, "differs", str(difference))
        raise TaskError(f"this machine differs from what conform assumes: {difference}") from None


def require_time(bench: Bench, what: str) -> None:
    if bench.clock.out_of_time():
        raise TaskError(f"the doctor's time ran out before {what}; `conform run --budget` can take longer")


def require_right_sum(bench: Bench, when: str, mode: str = EAGER) -> None:
    program = render(Case((Call("funcol.all_reduce"),), bench.plan.world_sizes[0]), bench.catalog)
    judgement = as_reported(program, mode, bench.executor.trial(program, mode))
    if judgement.verdict != "pass" or judgement.hangs:
        seen = "misses its first deadline" if judgement.verdict == "pass" else f"is `{judgement.verdict}`"
        raise Differs(f"{when}, a plain all-reduce {seen}" + f" ({judgement.message})" * bool(judgement.message))


def _run(bench: Bench, text: str, patience: float | None = None) -> Outcome:
    program = Program("doctor", text, bench.plan.world_sizes[0], {}, [])
    return bench.executor.run_once(program, patience or bench.plan.timeout)


def start(bench: Bench) -> str:
    size = bench.plan.world_sizes[0]
    bench.pool.prepare(size)
    bench.pool.refresh()
    started = time.monotonic()
    bench.pool.prepare(size)
    seconds = time.monotonic() - started
    require_right_sum(bench, "on fresh workers")
    return f"fresh workers join in {seconds:.1f} s, and their first all-reduce is right"


def health_check(bench: Bench) -> str | None:
    """A kept group is trusted on this check's word, so it must be able to say both yes and no."""
    if not bench.backend.costly_groups:
        return None
    bench.pool.prepare(bench.plan.world_sizes[0])
    if not bench.pool.group_works():
        bench.pool.refresh()
        raise Differs("the check of a sound group fails or is too slow, so each refusal would cost the workers")
    return "a sound group passes the check that follows an error"


def error(bench: Bench) -> str:
    outcome = _run(bench, _PROGRAM.format(rank_0="raise ValueError('on purpose')"))
    if "on purpose" not in str(outcome.replies.get(0, {}).get("error")):
        raise Differs("an error on rank 0 alone does not reach the driver")
    require_right_sum(bench, "after an error on rank 0 alone")
    return "the workers recover from an error on rank 0 alone"


def crash(bench: Bench) -> str:
    if 3 not in _run(bench, _PROGRAM.format(rank_0="os._exit(3)")).deaths.values():
        raise Differs("the exit code of a worker that dies does not reach the driver")
    require_right_sum(bench, "after a crash")
    return "the workers recover from a crash"


def hang(bench: Bench) -> str:
    require_right_sum(bench, "before a hang")
    outcome = _run(bench, _PROGRAM.format(rank_0="time.sleep(3600)"), _HANG_SECONDS)
    if 0 not in outcome.stuck or "time.sleep(3600)" not in outcome.logs.get(0, ""):
        raise Differs("a rank that hangs is not reported with its stack")
    require_right_sum(bench, "after a hang")
    return "the workers recover from a hang, and its stack is kept"


def flight_recorder(bench: Bench) -> str | None:
    if not bench.backend.has_flight_recorder:
        return None
    log = _run(bench, _PROGRAM.format(rank_0="time.sleep(3600)"), _HANG_SECONDS).logs.get(0, "")
    if "reduce" not in log.partition("Flight recorder")[2]:
        raise Differs("the flight recorder does not show the collectives before a hang")
    return "the flight recorder shows the collectives before a hang"


def late_rank(bench: Bench) -> str | None:
    if bench.backend.cannot_run({"late=yes"}):
        return None
    calls = [call for reply in _run(bench, _STALL).replies.values() for call in reply["calls"]]
    if len(calls) < bench.plan.world_sizes[0] or any(call["intact"] != "True" for call in calls):
        raise Differs("holding a rank back fails, or changes its inputs")
    if (seconds := min(float(call["seconds"]) for call in calls)) < _LEAST_STALL:
        raise Differs(f"a late rank is only {1000 * seconds:.0f} ms late, too little for a missing wait to show")
    return f"a late rank is {1000 * seconds:.0f} ms late"


def cuda_graphs(bench: Bench) -> str | None:
    if CUDA_GRAPHS not in bench.plan.modes:
        return None
    require_right_sum(bench, "with CUDA graphs", CUDA_GRAPHS)
    return "an all-reduce is captured in a CUDA graph and replayed"


ALL = (start, health_check, error, crash, hang, flight_recorder, late_rank, cuda_graphs)
