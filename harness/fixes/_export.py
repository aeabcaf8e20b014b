"""The fixes as text for use elsewhere: one module to vendor, or a patch for torch's own source."""

import ast
import difflib
import re
from pathlib import Path

from harness._errors import ConformError

_HERE = Path(__file__).parent
_MODULES = (
    "_patching",
    "_forms",
    "_stacked",
    "_outputs",
    "_arguments",
    "_memory",
    "_members",
    "_lowerings",
    "_autograd",
    "_dtensor_caches",
    "_dtensor",
    "_pending",
    "_registry",
)
_TARGET = "distributed/_functional_collectives.py"
_HEADER = '''"""Fixes for PyTorch's collectives, written by `conform fix --export`. It needs only torch.

Import it and call `apply()` on every rank. `revert()` undoes that.
"""
'''

# Fix -> torch's function, its output, input and dim parameters, and the helper that finds views.
PATCHABLE = {
    "stacked_gather": ("all_gather_tensor_inplace", "output_tensor", "input_tensor", "gather_dim", "_gather_views"),
    "stacked_reduce_scatter": ("reduce_scatter_tensor_inplace", "output", "input", "scatter_dim", "_scatter_views"),
}


def _split(module: str) -> tuple[list[str], str]:
    """A module's imports from outside this package, and all that follows them."""
    source = (_HERE / f"{module}.py").read_text()
    imports = [node for node in ast.parse(source).body if isinstance(node, (ast.Import, ast.ImportFrom))]
    outside = [ast.unparse(node) for node in imports if "harness" not in ast.unparse(node)]
    return outside, "\n".join(source.splitlines()[imports[-1].end_lineno :]).strip() + "\n"


def exported_module() -> str:
    parts = [_split(module) for module in _MODULES]
    imports = sorted({line for lines, _ in parts for line in lines}, key=lambda line: ("torch" in line, line))
    return "\n".join([_HEADER, *imports, "\n", "\n\n".join(body for _, body in parts)])


def upstream_patch(name: str, torch_folder: Path) -> str:
    """A patch for `patch -p1`, in a checkout of PyTorch or in the folder that holds the torch package."""
    if name not in PATCHABLE:
        raise ConformError(f"there is no patch called {name}; choose {' or '.join(PATCHABLE)}")
    function, output, source_tensor, dim, helper = PATCHABLE[name]
    source = (torch_folder / _TARGET).read_text()
    node = next((n for n in ast.parse(source).body if isinstance(n, ast.FunctionDef) and n.name == function), None)
    last = node.body[-1] if node else None
    if not (node and isinstance(last, ast.Return) and ast.unparse(last).startswith(f"return {output}.copy_(")):
        raise ConformError(f"{function} in {torch_folder} no longer ends in a plain copy; it may be fixed already")
    lines = source.splitlines(keepends=True)
    copy = "".join(lines[last.lineno - 1 : last.end_lineno]).replace("return ", "", 1)
    lines[last.lineno - 1 : last.end_lineno] = [
        "    group_size = _size_of_group(group, tag)\n",
        f"    views = {helper}({output}, {source_tensor}, group_size, {dim})\n",
        "    if views is None:\n",
        f"        _reject_shape({output}.detach(), {source_tensor}.detach(), group_size, {dim}, {'gather' in name})\n",
        f"        return {output}\n",
        f"    result = {output}\n",
        f"    {output}, {source_tensor}, {dim} = views\n",
        copy,
        "    return result\n",
    ]
    if "def _size_of_group" not in source:  # the other patch brings the same helpers
        helpers = re.sub(r"  # type: ignore.*", "", _split("_forms")[1]).replace("collective_fixes::", "_c10d_checks::")
        lines.insert(node.lineno - 1, helpers + "\n\n")
    test_path = f"test/distributed/test_{name}.py"
    test = (_HERE / "regression_test.py.txt").read_text().replace("GATHERS = ...", f"GATHERS = {'gather' in name}")
    return "".join(
        [
            *difflib.unified_diff(
                source.splitlines(True), "".join(lines).splitlines(True), f"a/torch/{_TARGET}", f"b/torch/{_TARGET}"
            ),
            *difflib.unified_diff([], test.splitlines(True), "/dev/null", f"b/{test_path}"),
        ]
    )
