"""What the search hands to the engine."""

from dataclasses import dataclass

from harness._families.subject import Subject
from harness._judge.verdict import Judgement


@dataclass
class Turn:
    """The engine fills in the rest before it asks for the next. A case that it did not run gets no judgement."""

    subject: Subject
    mode: str
    after: Subject | None = None  # the one that has just run, whose compiled function this one shares
    judgement: Judgement | None = None
    seconds: float = 0.0
