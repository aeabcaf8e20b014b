"""A repro script: the program that the workers ran, the helpers it uses, the oracle's values and a main."""

import ast
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import jinja2
import torch

from harness._backends.base import Backend
from harness._families.files import defines
from harness._judge.errors import ACCIDENT
from harness._modes import runs_needed
from harness._program.forms import Expectation, Source
from harness._triage.repro_parts import free_names, helpers, imports, made_private
from harness._triage.repro_values import comparison, expected_source, with_plain_tensors

TEMPLATES = jinja2.Environment(  # it makes Python, so it does not escape HTML
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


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
        values=[", ".join(map(expected_source, rounds)) for rounds in expected.values],
        tolerant=any(e.rtol or e.atol for e in everything),
        comparison=comparison(everything),
        bools=any(getattr(e.value, "dtype", None) == torch.bool for e in everything),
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
    if source.path:
        # Keep a user's names and ours apart, and the user's imports first.
        text = prepared(source, folders, backend, patches)
        used = helpers(free_names(main) | {name[1:] for name in free_names(text) if name.startswith("_")})
        parts = [text, imports(used + main), made_private(used), made_private(main)]
    else:
        text = with_plain_tensors(program_first(source), source.world_size)
        text = prepared(replace(source, text=text), folders, backend, patches)
        used = helpers(free_names(text + main))
        parts = [imports(text + used + main), text, used, main]
    script = header(title) + "\n".join(filter(None, parts))
    # PyTorch's maintainers ask for under 100 lines. A user's text may hold blank lines that matter.
    return script if source.path or script.count("\n") < 100 else re.sub(r"\n{2,}", "\n", script)


def header(title: str) -> str:
    return f"# {' '.join(title.split())}. Run it with python: it exits non-zero while the fault is there.\n"


def program_first(source: Source) -> str:
    """Its text, with the function under test ahead of what makes its inputs."""
    start, end = source.text.find("def each_round("), source.text.find(source.function)
    if not source.function or not 0 <= start < end:
        return source.text
    head, setup, rest = source.text[:start], source.text[start:end], source.text[end + len(source.function) :]
    return f"{head}{source.function}\n{setup}{rest.lstrip()}"


def prepared(source: Source, folders: Sequence[str], backend: Backend, patches: Mapping[str, str]) -> str:
    """Its text after the backend's preamble, and able to import from its own folder and from these if it does."""
    tree, lines = ast.parse(source.text), source.text.splitlines(True)
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    names = {(getattr(node, "module", None) or each.name).partition(".")[0] for node in imports for each in node.names}

    def used(candidates: Sequence[str]) -> list[str]:
        return [f for f in candidates if any(Path(f, each).exists() for name in names for each in (name, f"{name}.py"))]

    first, last = used([str(Path(source.path).parent)] * bool(source.path)), used(folders)
    line = f"import sys; sys.path[:] = {first!r} + sys.path + {last!r}\n" * bool(first or last)
    first_code = backend.preamble, backend.give_way("".join([source.text, *patches.values()]))
    line += "".join(f"{code}\n" for code in first_code if code)
    at = max((node.end_lineno or 0 for node in imports if getattr(node, "module", "") == "__future__"), default=0)
    return "".join([*lines[:at], line, *lines[at:]])
