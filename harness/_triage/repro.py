"""A repro script: the text that the workers ran, the helpers it uses, the oracle's values and a main."""

import ast
import base64
import ctypes
import re
import zlib
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import jinja2
import torch

from harness._backends.base import Backend
from harness._families.files import defines
from harness._judge.errors import ACCIDENT
from harness._modes import runs_needed
from harness._program.forms import Expectation, Expected, Source
from harness._program.values import literal
from harness._worker import user_values

_PACKAGE = Path(__file__).parent.parent
TEMPLATES = jinja2.Environment(  # it makes Python, so it does not escape HTML
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_IMPORTS = {
    r"\bfuncol\.|c10d_functional": "import torch.distributed._functional_collectives as funcol",
    r"(?<![.\w])nn\.": "import torch.distributed.nn.functional as nn",
    r"(?<![.\w])checkpoint\(": "from torch.utils.checkpoint import checkpoint",
    r"\bdist\.functional_collectives\.": "import torch.distributed.functional_collectives",
    r"\bDeviceMesh\b": "from torch.distributed.device_mesh import DeviceMesh",
}
_STANDARD = (
    "base64",
    "collections",
    "contextlib",
    "enum",
    "faulthandler",
    "functools",
    "os",
    "pickle",
    "re",
    "socket",
    "sys",
    "tempfile",
    "threading",
    "time",
    "types",
    "zlib",
)
_HELPER_FILES = (
    "_program/prelude.py",
    "_program/shards.py",
    "_backends/replicas.py",
    "_worker/user_values.py",
    "_worker/flight.py",
    "_judge/order.py",
)
_SPELLED_OUT = 64  # elements; longer tensors are compressed


def repro_script(
    source: Source,
    expected: Expectation,
    mode: str,
    backend: Backend,
    *,
    title: str,
    arguments: Mapping[str, object] | None,
    tries: int,
    patches: Mapping[str, str],
    config: str = "",
    ordered: bool = False,
    folders: Sequence[str] = (),
) -> str:
    """`arguments` are torch.compile's. `patches` are files to run first, by name: the preload and the fixes.

    `config` is code that sets torch's options. With `ordered` it also compares the ranks' orders of collectives.
    """
    everything = [e for rank in expected.values for seen in rank for e in seen.values() if e]
    main = TEMPLATES.get_template("repro.py.jinja").render(
        source=source,
        expected=expected,
        backend=backend,
        values=[", ".join(map(_expected_source, rounds)) for rounds in expected.values],
        tolerant=any(e.rtol or e.atol for e in everything),
        signed=any(e.signed for e in everything),
        plain_values=any(not isinstance(e.value, torch.Tensor) for e in everything),
        compile_arguments=arguments and ", ".join(f"{key}={value!r}" for key, value in arguments.items()),
        eager_ranks=list(source.eager_ranks),
        tries=tries * runs_needed(mode),
        refusal="|".join(f"(?:{each.pattern})" for each in expected.refusals).replace("(?:(?i)", "(?i:"),
        patches=patches,
        config=config,
        ordered=ordered,
        chooses=bool(source.path) and defines(source.text, "modules_to_compile"),
        accident=ACCIDENT if expected.from_oracle else "",
    )
    text = with_neighbours(source, folders)
    if source.path:
        # Keep a user's names and ours apart, and the user's imports first.
        helpers = _helpers(main + "".join(f"{name}(" for name in user_values.__all__))
        names = "|".join(_functions())
        helpers, main = (re.sub(rf"(?<![\w.])({names})\(", r"_\1(", part) for part in (helpers, main))
        parts = [text, _imports(helpers + main), helpers, main]
    else:
        helpers = _helpers(text + main)
        parts = [_imports(helpers + text + main), helpers, text, main]
    script = header(title) + "\n".join(parts)
    # PyTorch's maintainers ask for under 100 lines. A user's text may hold blank lines that matter.
    return script if source.path or script.count("\n") < 100 else re.sub(r"\n{2,}", "\n", script)


def header(title: str) -> str:
    return f"# {' '.join(title.split())}\n# Run it with python: it exits non-zero while the fault is there.\n"


def with_neighbours(source: Source, folders: Sequence[str]) -> str:
    """Its text, able to import from its own folder and from these if it does."""
    tree, lines = ast.parse(source.text), source.text.splitlines(True)
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    names = {(getattr(node, "module", None) or each.name).partition(".")[0] for node in imports for each in node.names}

    def used(candidates: Sequence[str]) -> list[str]:
        return [f for f in candidates if any(Path(f, each).exists() for name in names for each in (name, f"{name}.py"))]

    first, last = used([str(Path(source.path).parent)] * bool(source.path)), used(folders)
    line = f"import sys; sys.path[:] = {first!r} + sys.path + {last!r}\n" * bool(first or last)
    at = max((node.end_lineno or 0 for node in imports if getattr(node, "module", "") == "__future__"), default=0)
    return "".join([*lines[:at], line, *lines[at:]])


def _imports(source: str) -> str:
    modules = [name for name in _STANDARD if re.search(rf"\b{name}\.", source)]
    lines = [f"import {', '.join(modules)}", "from math import inf, nan, prod"]
    lines += ["import torch, torch.distributed as dist", *(v for k, v in _IMPORTS.items() if re.search(k, source))]
    return "\n".join(lines) + "\n"


@cache
def _functions() -> dict[str, str]:
    """The workers' helpers by name, without annotations that would need imports."""
    sources: dict[str, str] = {}
    for file in _HELPER_FILES:
        for node in ast.parse((_PACKAGE / file).read_text()).body:
            if isinstance(node, ast.FunctionDef):
                if not any(
                    "custom_op" in ast.unparse(each) for each in node.decorator_list
                ):  # its annotations are its schema
                    for function in (each for each in ast.walk(node) if isinstance(each, ast.FunctionDef)):
                        function.returns = None
                        for argument in (*function.args.args, *filter(None, [function.args.vararg])):
                            argument.annotation = None
                sources[node.name] = ast.unparse(node) + "\n"
            elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
                sources[next(reversed(sources))] += ast.unparse(node) + "\n"
    return sources


def _helpers(source: str) -> str:
    """Those that `source` calls, and those that they call."""
    found, last = "", None
    while found != last:
        used = [text for name, text in _functions().items() if re.search(rf"(?<![\w.]){name}\(", source + found)]
        found, last = "\n".join(used), found
    return found


def _expected_source(seen: Mapping[str, Expected | None]) -> str:
    return "{" + ", ".join(f"{name!r}: {_value_source(each)}" for name, each in seen.items() if each) + "}"


def _value_source(expected: Expected) -> str:
    value = expected.value
    if not isinstance(value, torch.Tensor):
        return repr(repr(value))
    if value.numel() <= _SPELLED_OUT:
        source = f"tensor({literal(value.flatten().tolist() or [0])}, {value.dtype}, 'cpu', {tuple(value.shape)})"
    else:
        dense = value.contiguous()
        packed = base64.b64encode(zlib.compress(ctypes.string_at(dense.data_ptr(), dense.nbytes), 9)).decode()
        source = f"unpack({packed!r}, {value.dtype}, {tuple(value.shape)})"
    return f"({source}, {expected.rtol!r}, {expected.atol!r})" if expected.rtol or expected.atol else source
