"""The code that a stored call may hold: operations on its tensors and on literals, or a form of the user's own."""

import ast
import re
from collections.abc import Iterable
from functools import cache, lru_cache, reduce

import torch

from harness._families.dtensor import opinfo
from harness._program.nodes import Inapplicable

_TENSOR = re.compile(r"\b[xy][0-9]+\b")
_FUNCTION = re.compile(r"(F|torch(?:\.(?:fft|linalg|masked|special|ops\.aten))?)\.(\w+)(\.default)?")
_TEXT = re.compile(r"[\w ,.>-]*")  # a mode, or an equation of einsum; never a path
_MOVES = ("redistribute", "full_tensor")
_PRIVATE_IN_OTHER_OPINFOS = ("_scaled_dot_product_flash_attention_for_cpu",)  # of torch 2.8 to 2.16
_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_UNREADABLE = (SyntaxError, ValueError, RecursionError, MemoryError)


@lru_cache(4096)
def is_operation(code: str) -> bool:
    """Raises Inapplicable if it calls a function that this torch lacks, as a case from another release may."""
    try:
        return _is_tensor(ast.parse(code, mode="eval").body)
    except _UNREADABLE:
        return False


def is_form_of(code: str, trusted: Iterable[str]) -> bool:
    """One of these, but for what chaining and shrinking change: other tensors, and fewer arguments."""
    tree = _unnumbered(code)
    return tree is not None and any((own := _unnumbered(each)) and _is_within(tree, own) for each in trusted)


@lru_cache(4096)
def _unnumbered(code: str) -> ast.Module | None:
    try:
        ast.dump(tree := ast.parse(_TENSOR.sub("x0", code)))  # so that it is not too deep to compare
    except _UNREADABLE:
        return None
    return tree


def _is_within(tree: ast.Module, own: ast.Module) -> bool:
    match tree.body, own.body:
        case [ast.Expr(ast.Call() as call)], [ast.Expr(ast.Call() as whole)]:
            given, offered = ([ast.dump(node) for node in (each.func, *each.args)] for each in (call, whole))
            named = {*map(ast.dump, call.keywords)} <= {*map(ast.dump, whole.keywords)}
            return named and given == offered[: len(given)]
    return ast.dump(tree) == ast.dump(own)


def _is_tensor(node: ast.expr) -> bool:
    """Or whatever else an operation gives."""
    match node:
        case ast.Name(name):
            return bool(_TENSOR.fullmatch(name))
        case ast.Attribute(value, name):
            return _is_tensor(value) and name in _sampled() and not callable(getattr(torch.Tensor, name, str))
        case ast.Subscript(left, right):
            return _is_tensor(left) and _is_argument(right)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return isinstance(op, _OPERATORS) and _is_tensor(left) and _is_argument(right)
        case ast.Call(ast.Attribute(value, name) as function, arguments, keywords):
            plain = all(map(_is_argument, arguments))
            plain &= all(each.arg not in (None, "device") and _is_argument(each.value) for each in keywords)
            return plain and (_is_method(name) if _is_tensor(value) else _is_function(ast.unparse(function)))
    return False


def _is_argument(node: ast.expr | None) -> bool:
    match node:
        case ast.Constant(str(text)):
            return bool(_TEXT.fullmatch(text))
        case ast.Constant(value) | ast.UnaryOp(ast.USub(), ast.Constant(value)):
            return value is None or value is ... or isinstance(value, int | float)
        case None | ast.Name("inf" | "nan" | "to") | ast.UnaryOp(ast.USub(), ast.Name("inf")):
            return True
        case ast.Attribute(ast.Name("torch"), name):
            return isinstance(vars(torch).get(name), torch.dtype | torch.memory_format | torch.layout)
        case ast.List(items) | ast.Tuple(items) | ast.Call(ast.Name("slice"), items, []):
            return all(map(_is_argument, items))
        case ast.Slice(lower, upper, step):
            return all(map(_is_argument, (lower, upper, step)))
    return node is not None and _is_tensor(node)


def _is_method(name: str) -> bool:
    return name in _MOVES or any(each in _sampled() or _is_public_op(each) for each in (name, name.removesuffix("_")))


def _is_function(dotted: str) -> bool:
    if not (parts := _FUNCTION.fullmatch(dotted)):
        return False
    module, name = "torch.nn.functional" if parts[1] == "F" else parts[1], parts[2]
    path = f"{module}.{name}".removeprefix("torch.")
    if not hasattr(reduce(getattr, module.split(".")[1:], torch), name):
        raise Inapplicable(f"torch {torch.__version__} has no {module}.{name}")
    if module == "torch.ops.aten":
        return not _sampled().isdisjoint((name, dotted)) or _is_public_op(name)
    if parts[3]:
        return False
    if not _sampled().isdisjoint((path, dotted)):
        return True
    if parts[1] == "F" and getattr(torch.nn.functional, name) in _functionals():
        return True
    return _is_public_op(name if parts[1] == "F" else path.replace(".", "_"))


@cache
def _sampled() -> frozenset[str]:
    return frozenset([*opinfo.names(), *_PRIVATE_IN_OTHER_OPINFOS])


@cache
def _functionals() -> list[object]:
    return list(torch.overrides.get_overridable_functions()[torch.nn.functional])


def _is_public_op(name: str) -> bool:
    """Of ATen's dispatcher, and on tensors. Another release's OpInfo has samples of some that this one's lacks."""
    if name.startswith("_") or name.endswith("_") or name not in _dispatched():
        return False
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    return any("Tensor" in str(each.type) and not each.is_out for schema in schemas for each in schema.arguments)


@cache
def _dispatched() -> frozenset[str]:
    names = torch._C._dispatch_get_all_op_names()
    return frozenset(name.removeprefix("aten::").partition(".")[0] for name in names if name.startswith("aten::"))
