"""Gives a training file the rounds of a program: the ranks' steps, or the work of the one process."""

import json
from collections.abc import Iterator
from typing import Any

import torch

from harness._training.file import TrainingFile, Unjudgeable
from harness._training.measuring import measure
from harness._training.rank import RankTraining
from harness._worker import wire
from harness._worker.user_probes import drawn


def adapted(names: dict[str, Any], task: wire.Training, compile_arguments: dict[str, Any] | None) -> dict[str, Any]:
    def each_round(rank: int, device: Any) -> Iterator[list[Any]]:
        file = TrainingFile(names, task["steps"], task["dtype"], task["seed"], device)
        if task["job"] == "train":
            training = RankTraining(file, compile_arguments, task["watched"])
            yield from ([lambda step=step: training.step(step)] for step in range(file.steps))
        elif task["job"] == "measure":
            yield [lambda: json.dumps(measure(file, task["records"], task["watched"])).encode()]
        else:
            yield [lambda: _rehearse(file)]

    return {"each_round": each_round, "program": None, "observe": lambda *given: {"answer": given[-1]()}}


def _rehearse(file: TrainingFile) -> bytes:
    """The steps must run in one process, and without chance, before anything can be held against them."""
    model = file.model().to(file.device)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise Unjudgeable("`model` has no parameter to train; give it one, or write a program file")
    if not isinstance(file.names.get("mixed_precision", torch.float32), torch.dtype):
        raise Unjudgeable("`mixed_precision` is no dtype; set it to one, such as torch.bfloat16")
    optimizer = file.optimizer(list(model.parameters()))

    def train(batch: Any) -> None:
        optimizer.zero_grad()
        loss = file.names["loss"](model, *batch)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise Unjudgeable("`loss` does not return a tensor of one element; return the mean over the batch")
        loss.backward()
        optimizer.step()

    with torch.compiler.set_stance("force_eager"):
        for step in range(file.steps):
            batch = file.placed(file.batch(step), None, file.device)
            if draw := drawn(lambda batch=batch: train(batch)):  # type: ignore[misc]
                raise Unjudgeable(
                    f"its step draws random numbers ({draw}), which the ranks and one process would not share; "
                    "set dropout to 0 for the check, or draw in `batch`"
                )
    return b""
