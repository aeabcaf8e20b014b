"""One rank's training steps. It records what it holds, and judges nothing."""

import contextlib
import io
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from harness._training.file import TrainingFile, Unjudgeable
from harness._training.parts import part
from harness._training.watch import Watch

_WRAPPED = ("_checkpoint_wrapped_module", "_orig_mod", "_fsdp_wrapped_module")


class RankTraining:
    """`compile_arguments` are torch.compile's, or None for eager. Modules are watched in the step `watched`."""

    def __init__(self, file: TrainingFile, compile_arguments: Mapping[str, Any] | None, watched: int = 0) -> None:
        self._file, self._watched, self._eager = file, watched, compile_arguments is None
        model = file.model()
        initial = {name: part(each) for name, each in model.named_parameters(remove_duplicate=False)}
        names = {module: name for name, module in model.named_modules()}
        self._model = file.names["parallelize"](model, dist.get_world_size(), file.device)
        if not isinstance(self._model, torch.nn.Module):
            raise Unjudgeable(f"`parallelize` returns {type(self._model).__name__}; return the model to train")
        self._modules: dict[str, Any] = {}
        parameters: dict[Any, str] = {}
        for name, module in _named(self._model, "", names):
            self._modules.setdefault(name, module)
            for own, parameter in module.named_parameters(recurse=False):
                parameters.setdefault(parameter, f"{name}.{own}".lstrip("."))
        # These are what the optimizer has. FSDP2 shows others while it computes.
        self._parameters = {name: parameter for parameter, name in parameters.items()}
        self._optimizer = file.optimizer(list(self._model.parameters()))
        self._loss = file.names["loss"]
        if compile_arguments is not None and not compile_chosen(file.names, [self._model], compile_arguments):
            self._loss = torch.compile(self._loss, **compile_arguments)
        self._start = {
            "initial": initial if dist.get_rank() == 0 else {},
            "weights": self._weights(),
            "precisions": _declared_precisions(self._model),
        }

    def step(self, step: int) -> bytes:
        """From 0."""
        file, batch = self._file, self._file.batch(step)
        share = file.placed(batch, None, "cpu")
        if "split" in file.names:
            share = file.names["split"](share, dist.get_rank(), dist.get_world_size())
        self._optimizer.zero_grad()
        watch = Watch(self._modules if step + 1 == self._watched else {})
        with torch.compiler.set_stance("force_eager") if self._eager else contextlib.nullcontext():
            loss = self._loss(self._model, *file.placed(share, None, file.device))
            record: dict[str, Any] = {"batch": batch, "loss": part(loss), "start": None if step else self._start}
            watch.forward = False
            loss.backward()
            record |= {"gradients": self._gradients(), "modules": watch.close() | {"share": share}}
            self._optimizer.step()
        record |= {"weights": self._weights(), "late": self._changed(record["gradients"])}
        torch.save(record, saved := io.BytesIO())
        return saved.getvalue()

    def _weights(self) -> dict[str, Any]:
        return {name: part(parameter) for name, parameter in self._parameters.items()}

    def _gradients(self) -> dict[str, Any]:
        return {name: part(parameter.grad) for name, parameter in self._parameters.items()}

    def _changed(self, before: Mapping[str, Any]) -> dict[str, Any]:
        """The gradients that the optimizer has rewritten. Some plans reduce them only there."""
        now = self._gradients().items()
        return {n: p for n, p in now if not (p and before[n] and torch.equal(p["values"], before[n]["values"]))}


def compile_chosen(names: Mapping[str, Any], arguments: Any, compile_arguments: Mapping[str, Any]) -> bool:
    """False if the file leaves the choice open."""
    if "modules_to_compile" not in names:
        return False
    for module in names["modules_to_compile"](*arguments):
        module.compile(**compile_arguments)
    return True


def _named(module: Any, name: str, known: Mapping[Any, str]) -> Iterator[tuple[str, Any]]:
    """Under the names that they had in `model()`, whatever has been wrapped around them. The outermost comes first."""
    name = known.get(module, name)
    yield name, module
    for own, child in module.named_children():
        wrapped = own in _WRAPPED or isinstance(module, torch.nn.parallel.DistributedDataParallel)
        yield from _named(child, name if wrapped else f"{name}.{own}".lstrip("."), known)


def _declared_precisions(model: Any) -> list[str]:
    """The dtypes in which FSDP2's policies and DDP's compression hooks were told to compute or communicate."""
    dtypes = []
    for module in model.modules():
        if hasattr(module, "_get_fsdp_state"):
            policy = module._get_fsdp_state()._mp_policy
            dtypes += [policy.param_dtype, policy.reduce_dtype, policy.output_dtype]
        for hook, _ in getattr(module, "_comm_hooks", ()):
            compressing = {"bf16_compress": torch.bfloat16, "fp16_compress": torch.float16}
            dtypes += [dtype for word, dtype in compressing.items() if word in getattr(hook, "__name__", "")]
    return sorted({str(dtype).removeprefix("torch.") for dtype in dtypes if dtype})
