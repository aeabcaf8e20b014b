"""A second set of workers beside those under test, which starts when it is first needed."""

from collections.abc import Callable

from harness._backends import make_backend
from harness._run.pool import Pool
from harness._settings import Plan
from harness._trials.executor import Executor, OnCpu


class SpareWorkers:
    def __init__(self, slot: int, say: Callable[[str], None]) -> None:
        self._slot, self._say = slot, say
        self._pools: list[Pool] = []

    def start(self, plan: Plan, purpose: str, on_cpu: OnCpu | None = None) -> Executor:
        self._say(f"Starting {purpose}.")
        backend = make_backend(plan.device, plan.backend)
        self._pools.append(pool := Pool(plan, backend, self._slot, self._say))
        return Executor(pool, backend, plan, on_cpu)

    def close(self) -> None:
        for pool in self._pools:
            pool.close()
