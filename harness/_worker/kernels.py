"""Builds all the new C++ kernels of a graph in one call of the compiler, and once for all ranks.

Nearly all the second that a kernel takes goes to reading headers and linking. Each kernel's source, the compiler and
its flags stay Inductor's own; only the binding to Python differs.
"""

import ctypes
import fcntl
import hashlib
import os
import re
import sys
from functools import cache
from pathlib import Path
from typing import Any

_PLAIN_KERNEL = re.compile(r'(\s*#include <[\w/.]+>\s*extern "C"\s+void\s+)kernel\(')


class _Kernel:
    def __init__(self, types: list[str], source: str, flags: str) -> None:
        self.name = "kernel_" + hashlib.sha256(f"{flags} {source}".encode()).hexdigest()[:32]
        self.source = _PLAIN_KERNEL.sub(rf"\1{self.name}(", source, count=1)
        self._pointers = ["*" in each for each in types]
        self.function: Any = None

    def __call__(self, *arguments: Any) -> None:
        pairs = zip(arguments, self._pointers, strict=True)
        self.function(*(ctypes.c_void_p(v.data_ptr()) if pointer else ctypes.c_int64(v) for v, pointer in pairs))


class KernelBatches:
    """Inductor asks for each kernel as it loads a graph's code, and then waits for them all."""

    def __init__(self) -> None:
        self._active = self._installed = False
        self._asked: list[_Kernel] = []

    def switch(self, on: bool) -> None:
        self._active = on
        if on and not self._installed:
            self._installed = True
            self._install()

    def _install(self) -> None:
        from torch._inductor.async_compile import AsyncCompile

        load, wait = AsyncCompile.cpp_pybinding, AsyncCompile.wait

        def deferring(compiler: Any, types: list[str], source: str) -> Any:
            simple = all("*" in each or each.endswith("int64_t") for each in types)
            if not (self._active and simple and _PLAIN_KERNEL.match(source)):
                return load(compiler, types, source)
            self._asked.append(_Kernel(types, source, _flags()))
            return self._asked[-1]

        def building(compiler: Any, scope: dict[str, Any]) -> None:
            asked, self._asked = self._asked, []
            if asked:
                _link(asked)
            wait(compiler, scope)

        AsyncCompile.cpp_pybinding, AsyncCompile.wait = deferring, building  # type: ignore[method-assign, assignment]


def _flags() -> str:
    from torch._inductor import config
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    return repr([str(pick_vec_isa()), os.environ.get("CXX"), [getattr(config.cpp, key) for key in _cpp_options()]])


@cache
def _cpp_options() -> list[str]:
    from torch._inductor import config

    return [key.removeprefix("cpp.") for key in config.get_config_copy() if key.startswith("cpp.")]


def _link(kernels: list[_Kernel]) -> None:
    """A link by each kernel's name leads to the library that holds it."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    folder = Path(cache_dir(), "batches")
    folder.mkdir(exist_ok=True)
    sources = {kernel.name: kernel.source for kernel in kernels}
    with (folder / f"{hashlib.sha256(' '.join(sources).encode()).hexdigest()[:2]}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the other ranks wait here, and then find them built
        if missing := [name for name in sources if not (folder / name).exists()]:
            batch = "".join(sources[name] for name in missing) + 'extern "C" void kernel() {}\n'
            library = sys.modules[CppPythonBindingsCodeCache.load_pybinding([], batch).__module__].__file__
            for name in missing:
                link = folder / f"{name}.{os.getpid()}"
                link.symlink_to(str(library))
                link.replace(folder / name)
    for kernel in kernels:
        kernel.function = ctypes.CDLL(str((folder / kernel.name).resolve()))[kernel.name]
