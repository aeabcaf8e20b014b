"""Records each step that DTensor takes in a program, with its operands and results, for the driver to check."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import patch

import torch
from torch.distributed.tensor import DTensor, _dispatch, _redistribute
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from harness._program.shards import local_parts
from harness._worker.planning import PLANNING
from harness._worker.wire import DECOMPOSITION, REDISTRIBUTE


class _Name(str):
    def __repr__(self) -> str:
        return str(self)


class _Enough(Exception):
    pass


def recording(each_round: Any, observe: Any, *, most: int | None, raises: bool) -> tuple[Callable[..., Any], ...]:
    """In place of its own values, `observe` gives `steps` and their tensors, up to any error or the `most` steps.

    If it `raises` the error, that is only afterwards, so that the driver does not wait for ranks that it has stranded.
    """
    errors: list[Exception] = []

    def rounds(*arguments: Any) -> Iterator[Any]:
        yield from each_round(*arguments)
        if errors and raises:
            raise errors.pop()

    def record(*arguments: Any) -> dict[str, Any]:
        recorder = _Recorder(most)
        PLANNING.start(True, repeats=True)
        with ExitStack() as stack:
            for module in (_dispatch, _redistribute):
                watched = functools.partial(recorder.redistribute, module.redistribute_local_tensor)
                stack.enter_context(patch.object(module, "redistribute_local_tensor", watched))
            try:
                with recorder:
                    observe(*arguments)
            except Exception as error:
                errors.append(error)
        return recorder.seen | {"steps": recorder.steps}

    return rounds, record


class _Recorder(TorchDispatchMode):
    def __init__(self, most: int | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[dict[str, Any]] = []  # in the order in which they ended
        self.seen: dict[str, Any] = {}
        self._most, self._count, self._keeping = most, 0, False

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        operands = [each for each in tree_leaves((arguments, keywords)) if isinstance(each, DTensor)]
        if not operands or self._keeping:
            return op(*arguments, **keywords)
        with self._step(str(op), _rule(op), (arguments, keywords)) as step:
            if self._most is not None and len(self.steps) >= self._most:
                raise _Enough
            result = op(*arguments, **keywords)
            if "empty" in str(op):  # what happened to be in its memory would loosen the check of the next step
                result._local_tensor.zero_()
            step["gives"] = self._keep((result, (arguments, keywords)))  # not every op that writes says so
            views = [each for each in tree_leaves(result) if isinstance(each, DTensor)] if op.is_view else []
            step["copied"] = not all(_share_memory(view, operands[0]) for view in views)
        return result

    def redistribute(self, original: Any, local: Any, before: Any, after: Any, **keywords: Any) -> Any:
        if self._keeping or before.tensor_meta is None or before.placements == after.placements:
            return original(local, before, after, **keywords)
        with self._step(REDISTRIBUTE, REDISTRIBUTE, ((_wrapped(local, before, before),), {})) as step:
            result = original(local, before, after, **keywords)
            step["gives"] = self._keep((_wrapped(result, after, before), ()))
        return result

    @contextmanager
    def _step(self, op: str, rule: str, takes: Any) -> Iterator[dict[str, Any]]:
        step = {"op": op, "rule": rule, "takes": self._keep(takes), "gives": "", "copied": False, "raised": True}
        step |= {"backward": torch._C._current_graph_task_id() >= 0, "first_inner": len(self.steps)}
        try:
            yield step
            step["raised"] = False
        finally:
            self.steps.append(step)

    def _keep(self, values: Any) -> str:
        """As Python, in which each tensor goes by its name in `seen`."""

        def name(tensor: torch.Tensor) -> _Name:
            self._count += 1
            self.seen[f"t{self._count}"] = "unread"
            # Reading a masked Partial uses up its mask, and DTensor cannot gather all of its other private placements.
            if "Mask" not in str(getattr(tensor, "placements", "")):
                with suppress(Exception):
                    self.seen |= local_parts({f"t{self._count}": tensor})
            return _Name(f"t{self._count}")

        self._keeping = True
        try:
            return repr(tree_map_only(torch.Tensor, name, values))
        finally:
            self._keeping = False


def _wrapped(local: Any, spec: Any, like: Any) -> DTensor:
    meta = like.tensor_meta._replace(dtype=local.dtype)
    return DTensor(local.detach(), spec.shallow_copy_with_tensor_meta(meta), requires_grad=False)


def _share_memory(view: DTensor, base: DTensor) -> bool:
    part, of = view._local_tensor, base._local_tensor
    return not part.numel() or torch._C._is_alias_of(part, of)  # type: ignore[attr-defined]


def _rule(op: Any) -> str:
    """The name of the function that places the op's results."""
    dispatcher = DTensor._op_dispatcher
    names = ("op_single_dim_strategy_funcs", "op_strategy_funcs", "op_to_rules")
    tables = [dispatcher._custom_op_handlers, *(getattr(dispatcher.sharding_propagator, name, {}) for name in names)]
    if (function := next((table[op] for table in tables if op in table), None)) is None:
        return DECOMPOSITION
    while hasattr(function, "func"):
        function = getattr(function, "__wrapped__", function.func)  # a fix goes by the rule that it wraps
    return str(getattr(function, "__qualname__", "")).partition(".")[0]
