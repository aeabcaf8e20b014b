"""A user's training file: optimizer steps on the ranks, held against the unparallelised model in one process."""

import json
import random
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from harness._errors import TaskError
from harness._families.files import FileFamily, Trial, read
from harness._families.stored import Own, check_world_size, foreign
from harness._families.subject import Subject
from harness._judge.errors import headline
from harness._judge.steps import judge_steps
from harness._judge.verdict import Judgement
from harness._modes import EAGER
from harness._program.forms import Expectation, Source
from harness._settings import TRAINING_DTYPES, Plan, shipped_plan, shipped_plans
from harness._training.account import departures
from harness._training.file import Unjudgeable
from harness._worker.wire import PEER_GONE

_MOST_STEPS = 1_000_000


@dataclass(frozen=True)
class Training:
    file: str
    source: str
    world_size: int
    steps: int
    dtype: str
    seed: int


class Trainings(FileFamily[Training]):
    name, record = "training", Training

    def given(self, plan: Plan) -> Sequence[Training]:
        options, sources = plan.options, self.own_files(plan).items()
        return [
            Training(path, source, size, options.steps, options.dtype or "", plan.seed)
            for size in plan.world_sizes
            for path, source in sources
        ]

    def shipped(self, plan: Plan) -> Sequence[Training]:
        """The Llama's plans on the fewest ranks that show them, in an order that the seed picks."""
        cases = []
        for path in sorted(path for start in ("plan", "fault") for path in shipped_plans().glob(f"{start}_*.py")):
            sizes = [size for size in plan.world_sizes if size in ((4, 8) if path.stem.endswith("_2d") else (2, 4))]
            cases += [Training(str(path), read(path), size, plan.options.steps, "", plan.seed) for size in sizes[:1]]
        return random.Random(plan.seed).sample(cases, len(cases))

    def vetted(self, case: Training, own: Own) -> Training:
        check_world_size(case.world_size)
        if case.dtype not in ("", *TRAINING_DTYPES):
            raise foreign("dtype", case.dtype)
        if not 0 < case.steps <= _MOST_STEPS:
            raise foreign("number of steps", case.steps)
        if path := shipped_plan(case.file):  # a file that the user names comes first
            own = Own({**own.files, str(path): own.files.get(str(path)) or read(path)})
        file, source = self.named(case.file, own)
        return replace(case, file=file, source=source)

    def subject(self, case: Training, **task: Any) -> Subject:
        """Its expectation asks only that every step answers. `examine` judges the answers."""
        own = {"job": "train", "steps": case.steps, "dtype": case.dtype, "seed": case.seed, "watched": 0, "records": []}
        size, rounds = (1, 1) if "job" in task else (case.world_size, case.steps)
        source = Source(case.source, size, path=case.file, breaks_graph=True, training=own | task)
        answered = Expectation([[{"answer": None}] * rounds] * size, from_oracle=False)
        return Subject(self.name, case, asdict(case), Path(case.file).stem, source, answered, dtype=case.dtype)

    def referenced(self, subject: Subject, plan: Plan, trial: Trial) -> Subject:
        if plan.device in ("xla", "tpu"):
            raise TaskError(f"{subject.case.file}: training files do not run on XLA; use --device cpu or cuda")
        self._alone(subject.case, trial, job="rehearse")
        return subject

    def examine(self, subject: Subject, mode: str, trial: Trial, watched: int = 0) -> Judgement:
        case = subject.case
        trained = trial(replace(self.subject(case, watched=watched), patch=subject.patch), mode)
        replies = [reply for _, reply in sorted(trained.outcome.replies.items())]
        if trained.outcome.oversized:
            raise TaskError(f"{case.file}: {trained.message}; check a smaller model")
        if unready := [reply["error"] for reply in replies if reply["error"] and reply["status"] == "setup"]:
            raise _unusable(case, "on import or in `parallelize`", unready)
        if [reply["status"] for reply in replies] != ["returned"] * case.world_size:
            return trained
        records = [[each["answer"] for each in reply["rounds"]] for reply in replies]
        measures = json.loads(self._alone(case, trial, job="measure", records=records, watched=watched))
        return judge_steps(trained, measures)

    def watch(self, subject: Subject, mode: str, seen: Judgement, trial: Trial) -> Judgement:
        """Hooks change the graph, so all but the modules stays as the unwatched run had it."""
        assert seen.measures is not None
        step = departures(seen.measures)[0]["step"]
        watched = self.examine(self.subject(replace(subject.case, steps=max(step, 1))), mode, trial, step)
        if watched.verdict != "wrong" or not watched.measures:
            return watched
        module, outputs = watched.measures["module"], watched.measures["outputs"]
        return replace(seen, measures={**seen.measures, "module": module, "outputs": outputs})

    def _alone(self, case: Training, trial: Trial, **task: Any) -> bytes:
        """In a fresh process with a world of its own, which nothing that `parallelize` did can reach."""
        judgement = trial(self.subject(case, **task), EAGER)
        if errors := [reply["error"] for reply in judgement.outcome.replies.values() if reply["error"]]:
            raise _unusable(case, "in one process", errors)
        if judgement.verdict != "pass":
            raise TaskError(f"{case.file} fails in one process ({judgement.message}); fix it, or raise --timeout")
        answer: bytes = judgement.outcome.replies[0]["rounds"][0]["answer"]
        return answer


def _unusable(case: Training, when: str, errors: Sequence[Any]) -> TaskError:
    error = min(errors, key=lambda each: bool(PEER_GONE.search(each["message"])))
    if error["type"] == Unjudgeable.__name__:
        return TaskError(f"{case.file} cannot be judged: {error['message']}")
    place = f" at {error['line']}" if error["line"] else ""
    return TaskError(f"{case.file} fails {when} ({headline(error)}{place}); fix it")
