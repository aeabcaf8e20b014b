"""Runs one subject in one mode, as many times as it takes to trust the verdict."""

import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, cast

from harness._backends.base import Backend
from harness._errors import ConformError, TaskError
from harness._families.subject import Subject
from harness._judge.errors import first_error, full_text, headline
from harness._judge.verdict import Judgement, as_error, judge, judge_error
from harness._modes import EAGER, compile_arguments, runs_needed, uses_inductor
from harness._patterns import all_hold
from harness._program.emit import is_imported
from harness._program.forms import Expectation, Source
from harness._program.nodes import Refusal
from harness._run.pool import Pool
from harness._run.torchrun import Lost
from harness._settings import Plan
from harness._trials.lapses import Lapses
from harness._trials.options import TorchOptions
from harness._worker.outcome import Outcome
from harness._worker.wire import PEER_GONE, Patch, Request, Training

# Unless it must be "sure", a first hang or crash stands, and "hasty" hardly waits for one. These are for
# searches whose end result is confirmed.
Rigour = Literal["sure", "once", "hasty"]
OnCpu = Callable[[Subject, str, Judgement], object]  # whether the case fails in the same place with Gloo on the CPU

_FIRST_PATIENCE = 2.0  # seconds; a suspected hang then gets the full timeout, on fresh workers
_HASTY_PATIENCE = 0.8
_ATTEMPTS = 5
_NOTHING = "program = None\ndef each_round(rank, device): return []"
_BUILD_FAILED = re.compile(r"CppCompileError|\.so: (file too short|invalid ELF|undefined symbol|cannot )")
# Ranks that are seen to have issued different collectives need no second try.
_MISMATCHED = re.compile(r"op\.preamble\.length|collective \d+ is (?!missing).*'s is (?!missing)")
_SHAPE_CHECK_FAILED = re.compile(r"fake tensor call|with fake tensors")


class Executor:
    def __init__(self, pool: Pool, backend: Backend, plan: Plan, on_cpu: OnCpu | None = None) -> None:
        self.pool, self.backend, self._on_cpu = pool, backend, on_cpu
        self._timeout, self._torch = plan.timeout, plan.environment["torch"]
        self.lapses = Lapses(plan.timeout)
        self.notices: list[str] = []
        self.options = TorchOptions(plan)

    def check_config(self, world_size: int) -> None:
        if problem := self.options.asked and self._lacks(Source(_NOTHING, world_size), self.options.asked):
            raise ConformError(f"--config: {problem}; correct it")

    def expected(self, subject: Subject) -> Expectation:
        """With the refusals that this backend is allowed."""
        tabled = self.tabled_refusals(subject.world_size, *subject.traits)
        return replace(subject.expected, refusals=(*subject.expected.refusals, *tabled))

    def tabled_refusals(self, world_size: int, *calls: frozenset[str]) -> list[Refusal]:
        return [
            Refusal(capability.reason, capability.pattern)
            for capability in self.backend.at(world_size).capabilities()
            if capability.pattern and any(all_hold(capability.traits, traits) for traits in calls)
        ]

    def cannot_run(self, subject: Subject) -> str:
        spare_ranks = self.pool.capacity - subject.world_size
        if spare_ranks < 0 or (spare_ranks and self.backend.whole_world):
            return f"it needs {subject.world_size} ranks"
        return next(filter(None, map(self.backend.at(subject.world_size).cannot_run, subject.traits)), "")

    def has_function(self, name: str, world_size: int) -> bool:
        return not self._lacks(Source(_NOTHING, world_size, requires=(name,)), {})

    def check_import(self, name: str, world_size: int) -> None:
        if is_imported(name) and (problem := self._lacks(Source(_NOTHING, world_size, requires=(name,)), {}, "setup")):
            raise TaskError(f"the workers cannot import {name} ({problem}); install it, or put it beside the case file")

    def has_pass(self, name: str, variant: str, world_size: int) -> bool:
        return name in self.options.existing and not self._lacks(
            Source(_NOTHING, world_size), self.options.passes[name].settings(variant)
        )

    def _lacks(self, source: Source, config: dict[str, Any], status: str = "missing") -> str:
        request = self._request(source, EAGER)
        request["patch"]["config"] = config
        with contextlib.suppress(Lost):
            replies = self.pool.run(request, source.world_size, self._timeout).replies.values()
            return next((reply["error"]["message"] for reply in replies if reply["status"] == status), "")
        return ""  # its cases will tell

    def run_once(self, source: Source, patience: float) -> Outcome:
        """In eager, unjudged and whatever the backend's table says. Raises Lost."""
        return self.pool.run(self._request(source, EAGER), source.world_size, patience)

    def run_patched(self, subject: Subject) -> Outcome:
        """In eager, unjudged, and with a first attempt's patience. Raises Lost."""
        patience = min(self._timeout, _FIRST_PATIENCE * self.backend.slowness)
        return self.pool.run(self._patched(subject, EAGER), subject.world_size, patience)

    def trial(self, subject: Subject, mode: str, *, rigour: Rigour = "sure", reuse: bool = False) -> Judgement:
        """With `reuse`, the function compiled for the last subject serves again if its source is the same."""
        judgement = self._trial(subject, mode, rigour, reuse)
        if rigour != "sure" or not (plain := self._on_plain_tensors(subject, mode, judgement)):
            return judgement
        reason = "it fails on plain tensors too, or differs there from the driver's torch"
        return Judgement("unsupported", plain.message, reason=reason, tried=False)

    def _on_plain_tensors(self, subject: Subject, mode: str, judgement: Judgement) -> Judgement | None:
        """What explains the judgement, with nothing distributed. A step that raises also looks like a rejection."""
        if subject.control and judgement.is_fault:
            plain = self._trial(replace(subject, source=subject.control), mode, "sure", False)
            # Other values on plain tensors explain no error, and an error there explains no wrong values.
            alike = plain.is_fault and (plain.verdict == "wrong") == (judgement.verdict == "wrong")
            return plain if alike or (plain.verdict == "unsupported" and not plain.tried) else None
        stopped = judgement.verdict in ("error", "crash") or (judgement.is_right and subject.expected.must_reject)
        if not (stopped and (steps := subject.plain_steps())):
            return None
        alone = replace(subject, source=steps, expected=Expectation([[{}]] * subject.world_size), traits=())
        if not (plain := self._trial(alone, EAGER, "sure", False)).is_fault:
            return None
        # It must be what stops the case itself, which a compiler may put in words of its own.
        eager = judgement if mode == EAGER else self._trial(subject, EAGER, "sure", False)
        alike = plain.verdict == eager.verdict if plain.verdict != "error" else plain.signature in eager.message
        return plain if alike else None

    def _trial(self, subject: Subject, mode: str, rigour: Rigour, reuse: bool) -> Judgement:
        backend = self.backend.at(subject.world_size)
        if reason := self.cannot_run(subject) or ("" if backend.has_mode(mode) else f"{backend.label} has no {mode}"):
            return Judgement("unsupported", reason, reason=reason, tried=False)
        source, invalid = subject.source, subject.expected.must_reject
        # An eager rank would be left waiting while the others fail to trace.
        strands = bool(source.eager_ranks) and not source.traceable and self.backend.costly_groups
        whole = not (source.breaks_graph or strands)
        first = self._settled(subject, mode, whole, rigour, reuse)
        error = first_error(first.outcome)
        if mode != EAGER and not (whole or source.traceable or invalid) and first.verdict == "pass":
            return replace(first, verdict="graph-break", message="Dynamo does not trace this collective")
        if mode == EAGER or not whole or not error or first.verdict == "crash":
            partly_eager = first.partly_eager or source.partly_eager or not whole
            return replace(first, partly_eager=partly_eager, broke_graph=not whole)
        if source.traceable and not error["from_tracing"]:
            return replace(first, partly_eager=source.partly_eager)
        second = self._settled(subject, mode, False, rigour, False)
        if second.verdict == "pass" and not invalid:
            claimed = source.traceable and first.verdict != "unsupported"
            return Judgement(
                "graph-break", headline(error), full_text(error), error["where"], claimed=claimed, outcome=first.outcome
            )
        if second.verdict == "error" and not invalid and _SHAPE_CHECK_FAILED.search(error["message"]):
            # The tracer found a fault of its own, which eager's error would hide.
            return judge_error(error, self.expected(subject).refusals, first.outcome)
        return replace(second, partly_eager=True, broke_graph=True)

    def trial_anyway(self, subject: Subject, mode: str) -> Judgement:
        """Once, of a case that the backend's table leaves out."""
        return self._settled(subject, mode, False, "hasty", False)

    def repeat(self, subject: Subject, mode: str, tries: int, *, rigour: Rigour = "sure") -> Judgement:
        """The first fault in so many tries, or else the last judgement. A refusal would only repeat."""
        for _ in range(tries - 1):
            if (judgement := self.trial(subject, mode, rigour=rigour)).is_fault or judgement.verdict == "unsupported":
                return judgement
        return self.trial(subject, mode, rigour=rigour)

    def _request(self, source: Source, mode: str, whole: bool = True, reuse: bool = False) -> Request:
        return Request(
            text=source.text,
            path=source.path,
            compile=compile_arguments(mode, source.dynamic, whole, self._torch),
            requires=source.requires,
            eager_ranks=list(source.eager_ranks),
            runs=1 if source.training else runs_needed(mode),
            function=source.function,
            reuse=reuse,
            patch=Patch(fixes=[], config={}),
            awaited=[],
            watches=self.options.watches if uses_inductor(mode) else {},
            long=source.long,
            training=cast(Training | None, source.training),
            probe=source.probe,
            fill=source.fill,
        )

    def _patched(self, subject: Subject, mode: str, whole: bool = True, reuse: bool = False) -> Request:
        request = self._request(subject.source, mode, whole, reuse)
        request["patch"] = Patch(fixes=list(subject.patch.fixes), config=self.options.config(subject, mode))
        return request

    def _settled(self, subject: Subject, mode: str, whole: bool, rigour: Rigour, reuse: bool) -> Judgement:
        """A hang, a death or a lost peer is the case's own only if it happens again on fresh workers."""
        source, expected = subject.source, self.expected(subject)
        request = self._patched(subject, mode, whole, reuse)
        request["awaited"] = list(expected.rejecting)
        needs_graph = mode != EAGER and (whole or (source.breaks_graph and source.traceable))
        doubts: list[Judgement] = []
        for _ in range(_ATTEMPTS):
            if source.path:
                self.pool.refresh()  # a user's program may leave anything behind, DTensor's cached groups for one
            hasty = rigour == "hasty" and not any("large" in traits for traits in subject.traits)
            brief = _HASTY_PATIENCE if hasty else _FIRST_PATIENCE
            patient = doubts or (rigour == "sure" and self.lapses.under_watch(subject))
            patience = self._timeout if patient else min(self._timeout, brief * self.backend.slowness)
            try:
                outcome = self.pool.run(request, subject.world_size, patience)
            except Lost as error:
                self.notices.append(f"torchrun was lost ({error}) and started again")
                continue
            self.lapses.count_run(subject)
            judgement = judge(expected, outcome, needs_graph=needs_graph)
            limit = self.backend.set_up_failure
            if limit and judgement.verdict == "crash" and re.search(limit, judgement.detail):
                reason = f"{self.backend.label} cannot run this program"
                return Judgement("unsupported", reason, reason=reason, tried=False)
            if judgement.verdict == "wrong":
                self.pool.doubt_group()
            if _BUILD_FAILED.search(judgement.detail + judgement.message) and self.pool.abandon_compile_cache():
                self.notices.append(
                    f"a C++ build failed during {subject.id}, so it was tried again on an empty compile cache"
                )
                continue
            if outcome.oversized or outcome.uncompiled or (outcome.unrecorded and judgement.verdict == "unknown"):
                return judgement
            # A device that runs out of memory on fresh workers too, where the CPU raises, was asked for too much.
            short = doubts and judgement.verdict == "unknown" and "out of memory" in judgement.message
            raised = first_error(outcome) if short and not source.path else None
            if raised and self._on_cpu and self._on_cpu(subject, mode, as_error(raised, outcome)):
                return as_error(raised, outcome)
            suspect = judgement.verdict in ("hang", "crash", "unknown") or PEER_GONE.search(judgement.message)
            if not suspect:
                for doubt in doubts:
                    self.lapses.add(subject, mode, doubt)
                return replace(judgement, hangs=sum(doubt.verdict == "hang" for doubt in doubts))
            if _confirmed(judgement, doubts, rigour) or (source.long and _MISMATCHED.search(judgement.message)):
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
