"""Runs one program in one mode, as many times as it takes to trust the verdict."""

import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

from harness._backends.base import Backend
from harness._judge.errors import first_error, full_text, headline
from harness._judge.lapses import Lapse, Lapses
from harness._judge.verdict import Judgement, judge, judge_error
from harness._modes import EAGER, compile_arguments, runs_needed
from harness._render.program import Program, Refusal
from harness._run.outcome import Outcome
from harness._run.pool import Pool
from harness._run.torchrun import Lost
from harness._settings import Plan
from harness._traits import all_hold
from harness._worker.wire import PEER_GONE, Patch, Request

# Unless it must be "sure", a first hang or crash stands, and "hasty" hardly waits for one. These are for
# searches whose end result is confirmed.
Rigour = Literal["sure", "once", "hasty"]

_FIRST_PATIENCE = 2.0  # seconds; a suspected hang then gets the full timeout, on fresh workers
_HASTY_PATIENCE = 0.8
_ATTEMPTS = 5
_BUILD_FAILED = re.compile(r"CppCompileError|\.so: (file too short|invalid ELF|undefined symbol|cannot )")
_SHAPE_CHECK_FAILED = re.compile(r"fake tensor call|with fake tensors")


class Executor:
    def __init__(
        self, pool: Pool, backend: Backend, plan: Plan, note: Callable[[str], None], on_lapse: Callable[[Lapse], None]
    ) -> None:
        self.pool = pool
        self._backend, self._timeout, self._note = backend, plan.timeout, note
        self._torch = plan.environment["torch"]
        self._lapses = Lapses(plan.timeout, on_lapse)

    def refusals(self, program: Program) -> list[Refusal]:
        return [*program.refusals, *self.tabled_refusals(*program.traits)]

    def tabled_refusals(self, *calls: frozenset[str]) -> list[Refusal]:
        return [
            Refusal(capability.reason, capability.pattern)
            for capability in self._backend.capabilities()
            if capability.pattern and any(all_hold(capability.traits, traits) for traits in calls)
        ]

    def cannot_run(self, program: Program) -> str:
        if program.world_size > self.pool.capacity:
            return f"it needs {program.world_size} ranks"
        return next(filter(None, map(self._backend.cannot_run, program.traits)), "")

    def has_function(self, name: str, world_size: int) -> bool:
        nothing = "program = None\ndef each_call(rank, device): return []"
        with contextlib.suppress(Lost):
            replies = self.run_once(Program(name, nothing, world_size, {}, [], requires=(name,)), self._timeout).replies
            return not any(reply["status"] == "missing" for reply in replies.values())
        return True  # its cases will tell

    def run_once(self, program: Program, patience: float) -> Outcome:
        """In eager, unjudged and whatever the backend's table says. Raises Lost."""
        return self.pool.run(self._request(program, EAGER, True, False), program.world_size, patience)

    def trial(self, program: Program, mode: str, *, rigour: Rigour = "sure", reuse: bool = False) -> Judgement:
        """With `reuse`, the function compiled for the last program serves again if its source is the same."""
        if reason := self.cannot_run(program):
            return Judgement("unsupported", reason, reason=reason, tried=False)
        # An eager rank would be left waiting while the others fail to trace.
        strands = bool(program.eager_ranks) and not program.traceable and self._backend.costly_groups
        whole = not (program.breaks_graph or strands)
        first = self._settled(program, mode, whole, rigour, reuse)
        error = first_error(first.outcome)
        if mode != EAGER and not (whole or program.traceable or program.must_reject) and first.verdict == "pass":
            return replace(first, verdict="graph-break", message="Dynamo does not trace this collective")
        if mode == EAGER or not whole or not error or first.verdict == "crash":
            partly_eager = first.partly_eager or program.partly_eager or not whole
            return replace(first, partly_eager=partly_eager, broke_graph=not whole)
        if program.traceable and not error["from_tracing"]:
            return replace(first, partly_eager=program.partly_eager)
        second = self._settled(program, mode, False, rigour, False)
        if second.verdict == "pass" and not program.must_reject:
            claimed = program.traceable and first.verdict != "unsupported"
            return Judgement(
                "graph-break", headline(error), full_text(error), error["where"], claimed=claimed, outcome=first.outcome
            )
        if second.verdict == "error" and not program.must_reject and _SHAPE_CHECK_FAILED.search(error["message"]):
            # The tracer found a fault of its own, which eager's error would hide.
            return judge_error(error, self.refusals(program), first.outcome)
        return replace(second, partly_eager=True, broke_graph=True)

    def trial_anyway(self, program: Program, mode: str) -> Judgement:
        """Once, of a case that the backend's table leaves out."""
        return self._settled(program, mode, False, "hasty", False)

    def repeat(self, program: Program, mode: str, tries: int, *, rigour: Rigour = "sure") -> Judgement:
        """The first fault in so many tries, or else the last judgement."""
        for _ in range(tries - 1):
            if (judgement := self.trial(program, mode, rigour=rigour)).is_fault:
                return judgement
        return self.trial(program, mode, rigour=rigour)

    def _request(self, program: Program, mode: str, whole: bool, reuse: bool) -> Request:
        return Request(
            text=program.text,
            path=program.path,
            compile=compile_arguments(mode, program.dynamic, whole, self._torch),
            requires=program.requires,
            eager_ranks=sorted(program.eager_ranks),
            runs=runs_needed(mode),
            graph=program.graph,
            reuse=reuse,
            patch=Patch(fixes=list(program.patch.fixes), config=dict(program.patch.config)),
            awaited=list(program.rejecting),
        )

    def _settled(self, program: Program, mode: str, whole: bool, rigour: Rigour, reuse: bool) -> Judgement:
        """A hang, a death or a lost peer is the case's own only if it happens again on fresh workers."""
        request = self._request(program, mode, whole, reuse)
        needs_graph = mode != EAGER and (whole or (program.breaks_graph and program.traceable))
        doubts: list[Judgement] = []
        for _ in range(_ATTEMPTS):
            if program.path:
                self.pool.refresh()  # a user's program may leave anything behind, DTensor's cached groups for one
            hasty = rigour == "hasty" and not any("large" in traits for traits in program.traits)
            brief = _HASTY_PATIENCE if hasty else _FIRST_PATIENCE
            patient = doubts or (rigour == "sure" and self._lapses.under_watch(program))
            patience = self._timeout if patient else min(self._timeout, brief * self._backend.slowness)
            try:
                outcome = self.pool.run(request, program.world_size, patience)
            except Lost as error:
                self._note(f"torchrun was lost ({error}) and started again")
                continue
            self._lapses.count_run(program)
            judgement = judge(program, outcome, self.refusals(program), needs_graph=needs_graph)
            limit = self._backend.set_up_failure
            if limit and judgement.verdict == "crash" and re.search(limit, judgement.detail):
                reason = f"{self._backend.label} cannot run this program"
                return Judgement("unsupported", reason, reason=reason, tried=False)
            if judgement.verdict == "wrong":
                self.pool.doubt_group()
            if _BUILD_FAILED.search(judgement.detail + judgement.message) and self.pool.abandon_compile_cache():
                self._note(f"a C++ build failed during {program.id}, so it was tried again on an empty compile cache")
                continue
            if outcome.oversized or outcome.uncompiled:
                return judgement
            suspect = judgement.verdict in ("hang", "crash", "unknown") or PEER_GONE.search(judgement.message)
            if not suspect:
                for doubt in doubts:
                    self._lapses.add(program, mode, doubt)
                return replace(judgement, hangs=sum(doubt.verdict == "hang" for doubt in doubts))
            if _confirmed(judgement, doubts, rigour):
                return judgement
            doubts.append(judgement)
            self.pool.refresh()
        last = f"; the last: {doubts[-1].message}" if doubts else ""
        return Judgement("unknown", f"no stable outcome in {_ATTEMPTS} attempts{last}")


def _confirmed(judgement: Judgement, earlier: Sequence[Judgement], rigour: Rigour) -> bool:
    """An attempt that something outside ended confirms only a fault that ends every attempt that way."""
    outside = judgement.outcome.hit_from_outside
    repeats = sum((each.verdict, each.outcome.hit_from_outside) == (judgement.verdict, outside) for each in earlier)
    if outside:
        return repeats == _ATTEMPTS - 1
    # Two stray aborts can hit one slow compile, and a third try costs only a fork.
    return rigour != "sure" or repeats >= (2 if judgement.verdict == "crash" else 1)
