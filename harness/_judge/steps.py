"""The verdict on training steps, from their errors and allowances."""

from dataclasses import replace

from harness._judge.verdict import Judgement
from harness._training.account import departures, headline, says_nothing
from harness._training.measures import Measures


def judge_steps(trained: Judgement, measures: Measures) -> Judgement:
    """`trained` says whether every rank took every step, and in a compiled graph if it had to."""
    message = headline(measures)
    if departures(measures):
        return replace(trained, verdict="wrong", message=message, detail=message, measures=measures)
    if says_nothing(measures):
        message = (
            "every gradient is zero or lost in rounding, so agreement shows nothing; use a wider dtype or other data"
        )
        return replace(trained, verdict="unknown", message=message, measures=measures)
    return replace(trained, message=message if trained.verdict == "pass" else trained.message, measures=measures)
