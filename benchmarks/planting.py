"""Ways to plant a fault in torch. Each logs the program in which it acts, so a finding can be traced to it."""

import hashlib
import linecache
import os
from collections.abc import Callable
from typing import Any

import torch

from harness.fixes._patching import Function, Patcher, tensors_in

NAMES: list[str] = []
patcher = Patcher()
wait = torch.ops._c10d_functional.wait_tensor


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def program_text() -> str:
    return "".join(linecache.getlines("case.py"))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def acts(name: str) -> bool:
    """With MUTANTS_WATCH set it only logs where it would have."""
    with open(os.environ["MUTANT_LOG"], "a") as log:  # noqa: PTH123
        log.write(f"{name} {hashlib.sha256(program_text().encode()).hexdigest()}\n")
    return "MUTANTS_WATCH" not in os.environ


def is_chosen(name: str) -> bool:
    """MUTANTS, a list with commas, plants only those."""
    return name in os.environ.get("MUTANTS", name).split(",")


def after(name: str, method: str, when: Function, harm: Function) -> None:
    """In eager: once the collective is done, `harm` gets its tensors, outputs first."""

    def call(original: Function, group: Any, *arguments: Any) -> Any:
        work, tensors = original(group, *arguments), [t.data for t in tensors_in(arguments)]
        work.wait()
        if tensors and tensors[0].numel() and when(tensors[0], group, arguments[-1]) and acts(name):
            harm(*tensors)
        future: torch.futures.Future[Any] = torch.futures.Future()  # a second wait could undo the harm
        future.set_result([])
        return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]

    if is_chosen(name):
        NAMES.append(name)
        patcher.gloo_methods(method.split(), call)


def kernel(name: str, op: str, when: Function, change: Function) -> None:
    """In a functional op, under every mode that reaches it. Only Inductor reaches those that end in `_`."""

    def call(original: Function, *arguments: Any) -> Any:
        result = original(*arguments)
        last = tensors_in(result)[-1]
        if last.numel() and when(tensors_in(arguments)[0], *arguments[1:]):
            for tensor in tensors_in(result):
                wait(tensor)
            changed = change(last.clone())
            if not torch.equal(changed, last) and acts(name):  # else it would share the blame for another's harm
                last.copy_(changed)
        return result

    if is_chosen(name):
        NAMES.append(name)
        patcher.kernel(op, call)


def traced(name: str, function: str, when: Function, change: Callable[..., Any]) -> None:
    """In what Dynamo traces. `change` gets the original function and its arguments."""

    def wrap(original: Function) -> Function:
        def mutant(*arguments: Any, **keywords: Any) -> Any:
            values = [*arguments, *keywords.values()]
            if torch.compiler.is_compiling() and when(*values) and acts(name):
                return change(lambda: original(*arguments, **keywords), *values)
            return original(*arguments, **keywords)

        return mutant

    if is_chosen(name):
        NAMES.append(name)
        patcher.function(function.split(), [], wrap)


def spoil(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.copy_(tensor == 0)


def swap(first: torch.Tensor, second: torch.Tensor, *_: Any) -> torch.Tensor:
    saved = first.clone()
    first.copy_(second)
    return second.copy_(saved)


def spoil_last(tensor: torch.Tensor, *_: Any) -> torch.Tensor:
    spoil(tensor[(-1,) * tensor.dim()])
    return tensor


def floats(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point()
