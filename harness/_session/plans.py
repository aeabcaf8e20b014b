"""The Llama's plans as part of a search, so that a torch release is judged on whole training steps too."""

from collections.abc import Callable
from functools import partial

from harness._families.registry import Families
from harness._families.subject import Subject
from harness._families.training import Trainings
from harness._session.engine import Engine
from harness._settings import Plan
from harness._store.records import Note
from harness._weights import LEAST_TRAINING_SECONDS, TRAINING_TIME


def plan_tasks(plan: Plan, families: Families) -> list[tuple[str, str, Callable[[Engine], None]]]:
    """Each with its operation and label."""
    options, family = plan.options, families[Trainings.name]
    assert isinstance(family, Trainings)
    allowed = plan.budget and plan.budget * (1 if options.families == [family.name] else TRAINING_TIME)
    by_default = options.profile == "nightly" and not options.cases and (allowed or 0) >= LEAST_TRAINING_SECONDS
    if not (family.name in options.families if options.families else by_default) or plan.device in ("xla", "tpu"):
        return []
    subjects = map(family.subject, family.shipped(plan))
    return [
        (each.op, f"{family.name}-world{each.world_size}", partial(_run, family, each, allowed)) for each in subjects
    ]


def _run(family: Trainings, subject: Subject, allowed: float | None, engine: Engine) -> None:
    if allowed and engine.checks.seconds > allowed:
        engine.journal.note(
            Note(kind="notice", text=f"{subject.op} was left out: the training steps had had their time.")
        )
        return
    # Inductor's variants have the long programs to test them, and each would take a compile of the whole model.
    modes = [mode for mode in engine.plan.modes if not mode.startswith("inductor_")]
    engine.checks.judge(family, subject, modes := modes or engine.plan.modes)
    for entry in (entry for entry in engine.known.in_force if entry.family == family.name and subject.op in entry.ops):
        expected = entry.is_expected_on(engine.plan.environment["torch"]) and any(map(entry.covers_mode, modes))
        if expected and entry.id not in engine.journal.hit:
            engine.journal.note(Note(kind="unmatched", text=entry.id))
