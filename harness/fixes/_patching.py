"""What every fix is made of: a test of whether torch needs it, and changes that can be undone."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

Function = Callable[..., Any]


class UnexpectedTorch(RuntimeError):
    """torch's internals are not what a fix was written for. Nothing was changed."""


class Patcher:
    """Changes torch in memory, and remembers how to undo it."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    def attribute(self, owner: Any, name: str, value: object) -> None:
        self._undo.append(functools.partial(setattr, owner, name, vars(owner).get(name) or getattr(owner, name)))
        setattr(owner, name, value)

    def item(self, table: dict[Any, Any], key: Any, value: object) -> None:
        restore = functools.partial(table.__setitem__, key, table[key]) if key in table else lambda: table.pop(key)
        self._undo.append(restore)
        table[key] = value

    def both_ways(self, action: Callable[[], object]) -> None:
        """Do it now, and again on undoing."""
        action()
        self._undo.append(action)

    def function(self, names: Sequence[str], parameters: Sequence[str], wrap: Callable[[Function], Function]) -> None:
        """Wrap the first of these functional collectives that exists. It must start with `parameters`."""
        name = next((name for name in names if hasattr(funcol, name)), names[0])
        original = getattr(funcol, name, None)
        if original is None or list(inspect.signature(original).parameters)[: len(parameters)] != list(parameters):
            raise UnexpectedTorch(f"torch {torch.__version__} has no {name}({', '.join(parameters)}, ...)")
        wrapper = functools.wraps(original)(wrap(original))
        for module in (funcol, sys.modules.get("torch.distributed.functional_collectives")):
            if getattr(module, name, None) is original:
                self.attribute(module, name, wrapper)
        # Older releases hand Dynamo the function itself, not its name.
        remaps: dict[Any, Any] = funcol.traceable_collective_remaps
        for key in [key for key, value in remaps.items() if value is original]:
            self.item(remaps, key, wrapper)

    def gloo_methods(self, names: Sequence[str], call: Function) -> None:
        """Send Gloo's calls of these ProcessGroup methods to `call(method, group, *arguments)`.

        Wrapping the functions of torch.distributed would miss code that imported them earlier.
        """

        def wrap(name: str, method: Function) -> Function:
            def wrapper(group: Any, *arguments: Any, **keywords: Any) -> Any:
                if keywords or not runs_on_gloo(group, tensors_in(arguments)):
                    return method(group, *arguments, **keywords)
                return call(method, group, *arguments)

            # For a group written in Python, pybind takes this for an override, and would call it again for
            # ever unless the calling frame has the method's name.
            wrapper.__code__ = wrapper.__code__.replace(co_name=name)
            return torch.compiler.disable(wrapper)  # type: ignore[no-any-return]

        present = [name for name in names if hasattr(dist.ProcessGroup, name)]
        if not present:
            raise UnexpectedTorch(f"ProcessGroup in torch {torch.__version__} has none of {', '.join(names)}")
        for name in present:
            earlier = inspect.getattr_static(dist.ProcessGroup, name)
            self.attribute(dist.ProcessGroup, name, _GlooMethod(earlier, wrap(name, getattr(dist.ProcessGroup, name))))

    def gloo_kernel(self, name: str, call: Function) -> None:
        """As `kernel`, for Gloo's calls alone. CUDA's kernels stay as they are unless the default group needs it."""

        def on_gloo(kernel: Function, *arguments: Any, **keywords: Any) -> Any:
            parameters = getattr(torch.ops._c10d_functional, name).default._schema.arguments
            group = next(value for p, value in zip(parameters, arguments, strict=False) if p.name.startswith("group_n"))
            if not isinstance(group, dist.ProcessGroup):
                group = torch._C._distributed_c10d._resolve_process_group(group)
            chosen = functools.partial(call, kernel) if runs_on_gloo(group, tensors_in(arguments)) else kernel
            return chosen(*arguments, **keywords)

        on_cuda = dist.is_initialized() and "cuda" in _gloo_devices(dist.group.WORLD) and torch.cuda.is_available()
        self.kernel(name, on_gloo, ("CPU", "CUDA") if on_cuda else ("CPU",))

    def kernel(self, name: str, call: Function, devices: Sequence[str] = ("CPU",)) -> None:
        """Run `call(kernel, *arguments)` for a functional op. Graphs do not change, so nothing recompiles."""
        composite = torch.DispatchKey.CompositeExplicitAutograd
        op = getattr(getattr(torch.ops._c10d_functional, name, None), "default", None)
        if op is None or not op.has_kernel_for_dispatch_key(composite):
            raise UnexpectedTorch(f"torch {torch.__version__} has no composite kernel for {name}")
        for device in devices:
            if (name, device) not in _KERNELS:
                if op.has_kernel_for_dispatch_key(getattr(torch.DispatchKey, device)):
                    raise UnexpectedTorch(f"{name} has a kernel of its own for {device}, which this would hide")
                library = torch.library.Library("_c10d_functional", "IMPL")
                _KERNELS[name, device] = functools.partial(op._op_dk, composite)
                library.impl(name, functools.partial(_run_kernel, name, device), device)
                self._undo += [library._destroy, functools.partial(_KERNELS.pop, (name, device))]
            self.item(_KERNELS, (name, device), functools.partial(call, _KERNELS[name, device]))


class _GlooMethod:
    """A method that only groups with Gloo get. NCCL's groups, and any others, get torch's own."""

    def __init__(self, earlier: Any, wrapper: Any) -> None:
        self._earlier, self._wrapper = earlier, wrapper

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __get__(self, group: Any, owner: type | None = None) -> Any:
        return (self._wrapper if group is None or _gloo_devices(group) else self._earlier).__get__(group, owner)


# The dispatcher takes one kernel for each op and device, so fixes that share one are chained here.
_KERNELS: dict[tuple[str, str], Function] = {}


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_kernel(name: str, device: str, *arguments: Any, **keywords: Any) -> Any:
    """After a graph break Dynamo would trace the fixes' own code, and fail on their groups."""
    return _KERNELS[name, device](*arguments, **keywords)


@dataclass(frozen=True)
class Fix:
    """`unneeded` says why the installed torch can do without it, or else gives an empty string."""

    name: str
    summary: str
    unneeded: Callable[[], str]
    install: Callable[[Patcher], None]


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def runs_on_gloo(group: Any, tensors: Sequence[torch.Tensor]) -> bool:
    return bool(tensors) and tensors[0].device.type in _gloo_devices(group)


def _gloo_devices(group: Any) -> list[str]:
    return [device.type for device in group._device_types if group._get_backend(device).name() == "gloo"]


def without_gloo() -> str:
    """Gloo's faults are in C++ and need two live ranks to show, so they are assumed to be there."""
    return "" if dist.is_gloo_available() else "this torch has no Gloo"


def already_right(probe: Callable[[str], object]) -> str:
    """Try a call on meta tensors, with the name of a group of two that talks to nobody."""
    with _silent_group() as name:
        try:
            return "this torch gets it right" if probe(name) else ""
        except Exception:
            return ""


@contextmanager
def _silent_group() -> Iterator[str]:
    name: Any = "conform_probe"
    group = dist.ProcessGroup(0, 2)  # type: ignore[call-arg]
    torch._C._distributed_c10d._register_process_group(name, group)
    try:
        yield name
    finally:
        torch._C._distributed_c10d._unregister_process_group(name)


def meta(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
