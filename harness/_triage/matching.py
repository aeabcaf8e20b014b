"""Decides whether an entry accounts for a failure, without letting it hide another."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from harness._catalog import Collective
from harness._judge.executor import Executor
from harness._modes import EAGER
from harness._render.builder import render_if_applicable
from harness._triage import shrink
from harness._triage.failure import Failure
from harness._triage.known import Entry

_USES_OF_A_RESULT = ("grad", "after", "result_view", "read")


class Matcher:
    def __init__(self, executor: Executor, catalog: Mapping[str, Collective]) -> None:
        self._executor, self._catalog = executor, catalog

    def explain(self, failure: Failure, entries: Sequence[Entry]) -> tuple[Entry | None, Failure]:
        """The entry that accounts for a failure, or else the failure with all known triggers taken out."""
        program = failure.program
        for entry in entries if program.case else ():
            if not matches(entry, failure):
                continue
            assert program.case is not None
            # Symptoms that this entry lacks must outlive its trigger, as those of a second fault.
            foreign = failure.judgement.symptoms - set(entry.symptoms) if entry.symptoms else set()
            silent = failure.judgement.verdict in ("wrong", "hang", "crash")
            control = (
                render_if_applicable(shrink.without_trigger(program.case, entry.trigger), self._catalog)
                if silent
                else None
            )
            if not entry.trigger or control is None:
                if foreign:
                    continue
                return entry, failure
            if control.id == program.id:
                continue
            judgement = self._executor.trial(control, failure.mode)
            if not foreign <= judgement.symptoms:
                continue
            if not judgement.is_fault:
                return entry, failure
            other, rest = self.explain(Failure(control, failure.mode, judgement), entries)
            return (other and entry), rest
        return None, failure

    def explain_consequence(self, minimal: Failure, entries: Sequence[Entry]) -> Entry | None:
        """A result of the wrong shape makes whatever uses it raise, in words that no entry can foresee.

        So an error belongs to an entry if it needs a call that is broken even when nothing uses its result.
        """
        case = minimal.program.case
        if case is None or minimal.judgement.verdict != "error":
            return None
        for call in case.calls:
            alone = shrink.without_trigger(replace(case, calls=(call,)), _USES_OF_A_RESULT)
            program = render_if_applicable(alone, self._catalog)
            if program is None or program.id == minimal.program.id:
                continue
            judgement = self._executor.trial(program, minimal.mode)
            broken = judgement.verdict == "error" or any(mismatch.misshapen for mismatch in judgement.mismatches)
            if broken and (entry := self.explain(Failure(program, minimal.mode, judgement), entries)[0]):
                return entry
        return None


def matches(entry: Entry, failure: Failure) -> bool:
    judgement = failure.judgement
    return (
        judgement.verdict in entry.verdicts
        and (entry.covers_mode(failure.mode) or (judgement.partly_eager and entry.covers_mode(EAGER)))
        and entry.covers_calls(failure.program.traits)
        and (judgement.verdict in ("wrong", "hang", "accepted") or bool(re.search(entry.error, judgement.detail)))
        and (not (entry.symptoms and judgement.symptoms) or not judgement.symptoms.isdisjoint(entry.symptoms))
    )
