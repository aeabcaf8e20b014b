"""Live workers in a default group of any size, replaced whenever their state is in doubt."""

import contextlib
import queue
import secrets
import signal
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any, ClassVar

from harness._backends.base import Backend
from harness._errors import ConformError
from harness._modes import EAGER
from harness._run.exchange import ask
from harness._run.machine import explain_warm_up
from harness._run.torchrun import Lost, Torchrun
from harness._settings import Plan
from harness._worker import wire
from harness._worker.outcome import Outcome

_JOIN_SECONDS = 120
_GROWTH_MEGABYTES = 350  # then a worker is replaced; more on devices, whose compilers load after the fork
_CHECK_SECONDS = 1
_STARTS = 4


class _FailedStart(Exception):
    pass


class Pool:
    _owner: ClassVar["Pool | None"] = None  # whose workers have the devices, where only one process may have each

    def __init__(self, plan: Plan, backend: Backend, slot: int, say: Callable[[str], None]) -> None:
        self._plan, self._backend = plan, backend
        self.joined: dict[int, list[dict[str, Any]]] = {}  # what the workers said of themselves, by world size
        options = plan.options
        self.capacity = options.nnodes * options.nproc_per_node if options.nproc_per_node else max(plan.world_sizes)
        self._launch = partial(Torchrun, plan, backend, self.capacity, slot, say)
        self._torchrun: Torchrun | None = None
        self._workers: dict[int, Connection] = {}
        self._ranks: dict[int, int] = {}  # in the group, by torchrun's rank
        self._grouped = False
        self._generation = self._checks = 0
        self._first_megabytes = 0
        self._cache_salt = ""
        self._cache_in_doubt = True  # an earlier run may have been killed

    @property
    def world_size(self) -> int:
        return len(self._workers)

    def applied_fixes(self) -> list[str]:
        if not self.joined:
            self.prepare(self._plan.world_sizes[0])
        return list(next(iter(self.joined.values()))[0]["fixes"]["applied"])

    def start(self) -> Torchrun:
        self._torchrun = self._torchrun or self._launch(self._cache_salt)
        return self._torchrun

    def start_early(self) -> None:
        """The workers load torch while the driver does. Whatever goes wrong shows when they are first needed."""
        self.start().greet_in_background()

    def close(self) -> None:
        self._cache_in_doubt = True
        self._hang_up()
        if self._torchrun:
            self._torchrun.close()
            self._torchrun = None

    def run(self, request: wire.Request, world_size: int, patience: float) -> Outcome:
        """`patience` counts only the time in which no rank is compiling. Raises Lost if torchrun dies."""
        self.prepare(world_size)
        try:
            outcome = self._ask("run", request, patience)
            replies: list[wire.Reply] = list(outcome.replies.values())
            if outcome.deaths or outcome.stuck:
                self._cache_in_doubt = True
                self._stop_workers(outcome)
                outcome.spoiled = True
                return outcome
            unfinished = any(reply["unfinished_work"] for reply in replies)
            if unfinished or any(reply["status"] in ("raised", "setup", "oversized") for reply in replies):
                self.doubt_group()
            outcome.spoiled = not self._workers or (unfinished and not self._grouped)
            megabytes = max(reply["megabytes"] for reply in replies)
            self._first_megabytes = self._first_megabytes or megabytes
            if outcome.spoiled or megabytes > self._first_megabytes + _GROWTH_MEGABYTES * self._backend.slowness:
                self._stop_workers(outcome)
            return outcome
        except Lost:
            self.close()
            raise

    def abandon_compile_cache(self) -> bool:
        """Start over on an empty cache, if a process may have died while writing to this one."""
        if not self._cache_in_doubt or self._plan.options.nnodes > 1:
            return False
        self.close()
        self._cache_salt, self._cache_in_doubt = secrets.token_hex(8), False
        return True

    def doubt_group(self) -> None:
        """The ranks may no longer agree on which collective is next.

        A costly group is kept if it still works. If not, the workers go too: a call that NCCL refuses half way
        leaves their thread queueing every later collective, on a new group as well.
        """
        if not self._backend.costly_groups:
            self._grouped = False
        elif self._workers and not self.group_works():
            self.refresh()

    def group_works(self) -> bool:
        self._checks += 1
        answers = self._ask("check", 1 + self._checks, _CHECK_SECONDS * self._backend.slowness).replies
        return len(answers) == self.world_size and all(answers.values())

    def refresh(self) -> None:
        """The next program gets fresh workers."""
        self._hang_up()

    def logs(self) -> dict[int, str]:
        """What the workers have printed since this was last asked."""
        if not self._torchrun or not self._workers:
            return {}
        with contextlib.suppress(Lost):
            for rank in self._torchrun.supervisors:
                self._torchrun.tell(rank, "log")
            return {self._rank_in(at): self._torchrun.hear(at, "log") for at in sorted(self._torchrun.supervisors)}
        return {}

    def prepare(self, world_size: int) -> None:
        cause = ""
        for _ in range(_STARTS):
            try:
                fresh = len(self._workers) != world_size or not (self._grouped or self._backend.can_regroup)
                if fresh:
                    self._spawn(world_size)
                if not self._grouped:
                    self._join(world_size, fresh)
                return
            except _FailedStart as error:
                cause = str(error)
            except Lost as error:
                cause = str(error)
                self.close()
                if self._plan.options.nnodes > 1:
                    break  # only the user can start the other nodes again
        hint = (
            "--baseline-preload"
            if self._plan.is_control
            else "the --preload file"
            if self._plan.preload
            else "--backend and `conform doctor`"
        )
        raise ConformError(f"the workers could not start ({cause}); check {hint}")

    def _spawn(self, world_size: int) -> None:
        self._hang_up()
        if self._backend.whole_world:
            other, Pool._owner = Pool._owner, self
            if other and other is not self and other._torchrun:
                other._stop_workers(Outcome())
        torchrun = self.start()
        torchrun.wait_until_ready()
        self._stop_workers(Outcome())
        self._generation += 1
        self._first_megabytes, self._ranks = 0, {}
        parents = {torchrun.supervisors[rank]: rank for rank in range(self._backend.processes(world_size))}
        for rank in parents.values():
            torchrun.tell(rank, "spawn", {"generation": self._generation, "world_size": world_size})
        deadline = time.monotonic() + _JOIN_SECONDS * self._backend.slowness
        while len(self._workers) < world_size:
            if (ended := wait(list(parents), 0)) or time.monotonic() > deadline:
                outcome = Outcome(deaths={parents[c]: None for c in parents if c in ended})
                raise self._failed_start(outcome)
            with contextlib.suppress(queue.Empty):
                role, hello, connection = torchrun.channel.arrivals.get(timeout=0.05)
                if role == "worker" and hello["generation"] == self._generation:
                    self._workers[hello["rank"]] = connection
                else:
                    connection.close()

    def _join(self, world_size: int, fresh: bool) -> None:
        self._generation += 1
        key = f"group-{self._generation}"
        if self._plan.options.nnodes == 1:
            folder = self.start().private
            for stale in folder.glob("group-*"):
                if int(stale.name.removeprefix("group-")) < self._generation - 8:
                    stale.unlink(missing_ok=True)
            key = str(folder / key)
        outcome = self._ask("join", key, (_JOIN_SECONDS if fresh else 3) * self._backend.slowness)
        if outcome.deaths or outcome.stuck:
            raise self._failed_start(outcome)
        self._grouped = True
        identities = [outcome.replies[rank] for rank in range(world_size)]
        if fresh:
            self._take_ranks([identity["rank"] for identity in identities])
            identities.sort(key=lambda identity: identity["rank"])
        self._verify(identities)
        if error := max(identity.pop("warm_up_error") for identity in identities):
            if self.abandon_compile_cache():
                raise _FailedStart(explain_warm_up(error))
            raise ConformError(explain_warm_up(error))
        if fresh:
            self.joined[world_size] = identities

    def _take_ranks(self, ranks: list[int]) -> None:
        """Go by the ranks that the group gave the processes. On a TPU they follow the chips, not torchrun."""
        if sorted(ranks) == sorted(self._workers):
            self._workers = {rank: self._workers[process] for process, rank in enumerate(ranks)}
            self._ranks = dict(enumerate(ranks))

    def _rank_in(self, process: int) -> int:
        return self._ranks.get(process, process)

    def _verify(self, identities: list[dict[str, Any]]) -> None:
        environment = self._plan.environment
        for rank, identity in enumerate(identities):
            found = {**identity, "device": identity["device"].partition(":")[0]}
            asked = {"rank": rank, "world_size": len(identities), "backend": self._backend.at(len(identities)).name}
            for key, wanted in {**asked, "device": environment["device_type"], "torch": environment["torch"]}.items():
                if found[key] != wanted:
                    raise ConformError(
                        f"worker {rank} has {key} {found[key]}, not {wanted}, so its verdicts would mislead; "
                        "check --preload and each node's environment"
                    )
            if identity["not_compiling"] and self._plan.modes != [EAGER]:
                raise ConformError(
                    f"{identity['not_compiling']} turns compiling off, so the compiled modes would run in eager; "
                    "remove it, or give --modes eager"
                )

    def _failed_start(self, outcome: Outcome) -> _FailedStart:
        self._stop_workers(outcome)
        logs = [outcome.logs.get(rank, "").strip() for rank in (*outcome.deaths, *outcome.logs)]
        last = next((log.splitlines()[-1] for log in logs if log), "no output")
        return _FailedStart(f"{'a worker died' if outcome.deaths else 'a worker hung'}: {last}")

    def _ask(self, kind: str, body: Any, patience: float) -> Outcome:
        return ask(self._workers, kind, body, patience, self._backend.slowness)

    def _stop_workers(self, outcome: Outcome) -> None:
        """End every worker, adding exit codes and logs to `outcome`."""
        torchrun = self.start()
        threads = len(torchrun.supervisors) < self.capacity  # then one process holds every rank
        for process in torchrun.supervisors:
            torchrun.tell(process, "stop", 2.0 if self._rank_in(process) in outcome.deaths else 0)
        for process in sorted(torchrun.supervisors):
            rank, (code, log) = self._rank_in(process), torchrun.hear(process, "stopped")
            outcome.suspended |= code == -signal.SIGSTOP
            if log or rank in outcome.logs:
                outcome.logs[rank] = log + outcome.logs.get(rank, "")
            outcome.deaths |= {dead: code for dead in outcome.deaths if dead == rank or threads}
        self._hang_up()

    def _hang_up(self) -> None:
        for connection in self._workers.values():
            connection.close()
        self._workers = {}
        self._grouped = False
