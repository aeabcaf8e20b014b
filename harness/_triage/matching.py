"""Decides whether an entry accounts for a failure, without letting it hide another."""

import re
from collections.abc import Mapping, Sequence

from harness._catalog import Collective
from harness._judge.executor import Executor
from harness._modes import EAGER
from harness._render.builder import render_if_applicable
from harness._triage import shrink
from harness._triage.failure import Failure
from harness._triage.known import Entry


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


def matches(entry: Entry, failure: Failure) -> bool:
    judgement = failure.judgement
    return (
        judgement.verdict in entry.verdicts
        and (entry.covers_mode(failure.mode) or (judgement.partly_eager and entry.covers_mode(EAGER)))
        and entry.covers_calls(failure.program.traits)
        and (judgement.verdict in ("wrong", "hang", "accepted") or bool(re.search(entry.error, judgement.detail)))
        and (not (entry.symptoms and judgement.symptoms) or not judgement.symptoms.isdisjoint(entry.symptoms))
    )
