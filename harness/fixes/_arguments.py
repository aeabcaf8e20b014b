"""Functional collectives that mishandle a valid argument."""

import inspect
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

from harness.fixes._patching import Fix, Function, Patcher, already_right, meta

_GATHER = ["all_gather_single", "all_gather_tensor"]
_COALESCED_SCATTER = ["reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"]
_XLA_OPS = {"product": "mul", "band": "and", "bor": "or"}


def _newest(names: list[str]) -> Any:
    return next(getattr(funcol, name) for name in names if hasattr(funcol, name))


def _install_negative_gather_dim(patcher: Patcher) -> None:
    def wrap(original: Function) -> Function:
        def gather(self: torch.Tensor, gather_dim: int, *rest: Any, **keywords: Any) -> Any:
            in_range = -self.dim() <= gather_dim < 0
            return original(self, gather_dim + self.dim() if in_range else gather_dim, *rest, **keywords)

        return gather

    patcher.function(_GATHER, ["self", "gather_dim"], wrap)


def _install_permute_any_shape(patcher: Patcher) -> None:
    def wrap(original: Function) -> Function:
        def permute(self: torch.Tensor, *rest: Any, **keywords: Any) -> Any:
            if self.dim() == 1:
                return original(self, *rest, **keywords)
            return original(self.reshape(-1), *rest, **keywords).view(self.shape)

        return permute

    patcher.function(["permute_tensor"], ["self", "src_dst"], wrap)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _ranks_of(name: Any) -> list[int]:
    return dist.get_process_group_ranks(torch._C._distributed_c10d._resolve_process_group(name))


def _install_permute_group_name(patcher: Patcher) -> None:
    def wrap(original: Function) -> Function:
        def permute(self: torch.Tensor, src_dst: Any, group: Any, *rest: Any, **keywords: Any) -> Any:
            return original(self, src_dst, _ranks_of(group) if isinstance(group, str) else group, *rest, **keywords)

        return permute

    patcher.function(["permute_tensor"], ["self", "src_dst", "group"], wrap)


def _install_coalesced_input_list(patcher: Patcher) -> None:
    def wrap(original: Function) -> Function:
        def reduce_scatter(inputs: Any, *rest: Any, **keywords: Any) -> Any:
            return original(list(inputs), *rest, **keywords)

        return reduce_scatter

    patcher.function(_COALESCED_SCATTER, ["inputs"], wrap)


def _keeps_input_list(group: str) -> bool:
    inputs = [first := meta(2, 4)]
    _newest(_COALESCED_SCATTER)(inputs, "sum", [1], group)
    return inputs[0] is first


def _install_nested_ranks(patcher: Patcher) -> None:
    def wrap(original: Function) -> Function:
        def resolve(group: Any, tag: str = "") -> Any:
            if isinstance(group, list) and group and isinstance(group[0], list):
                mine = [ranks for ranks in group if dist.get_rank() in ranks]
                group = mine[0] if mine else group
            return original(group, tag)

        return resolve

    patcher.function(["_resolve_group", "_resolve_group_name"], ["group", "tag"], wrap)
    patcher.function(["_expand_group"], ["group", "tag"], wrap)


def _install_xla_reduce_ops(patcher: Patcher) -> None:
    def wrap(original: Function) -> Function:
        def reduce(self: torch.Tensor, reduceOp: Any, *rest: Any, **keywords: Any) -> Any:
            if self.device.type == "xla" and isinstance(reduceOp, str):
                reduceOp = _XLA_OPS.get(reduceOp.lower(), reduceOp)
            return original(self, reduceOp, *rest, **keywords)

        return reduce

    patcher.function(["all_reduce"], ["self", "reduceOp"], wrap)
    patcher.function(["reduce_scatter_single", "reduce_scatter_tensor"], ["self", "reduceOp"], wrap)


def _unless_source_has(function: Function, text: str) -> str:
    """For faults that need a real default group to show."""
    return "" if text in inspect.getsource(function) else "this torch has rewritten the faulty code"


NEGATIVE_GATHER_DIM = Fix(
    "negative_gather_dim",
    "all_gather_tensor takes a negative gather_dim",
    lambda: already_right(lambda group: _newest(_GATHER)(meta(1, 3), -1, group).shape == (1, 6)),
    _install_negative_gather_dim,
)
PERMUTE_ANY_SHAPE = Fix(
    "permute_any_shape",
    "permute_tensor takes tensors of any shape",
    lambda: _unless_source_has(funcol.permute_tensor, "= self.numel()"),
    _install_permute_any_shape,
)
PERMUTE_GROUP_NAME = Fix(
    "permute_group_name",
    "permute_tensor takes a group's name",
    lambda: _unless_source_has(funcol.permute_tensor, "_expand_group("),
    _install_permute_group_name,
)
COALESCED_INPUT_LIST = Fix(
    "coalesced_input_list",
    "the coalesced reduce_scatter leaves its input list alone",
    lambda: already_right(_keeps_input_list),
    _install_coalesced_input_list,
)
NESTED_RANKS = Fix(
    "nested_ranks",
    "functional collectives take a list of lists of ranks",
    lambda: _unless_source_has(
        _newest(["_resolve_group", "_resolve_group_name"]), "_resolve_group_name_by_ranks_and_tag"
    ),
    _install_nested_ranks,
)
XLA_REDUCE_OPS = Fix(
    "xla_reduce_ops",
    "PRODUCT, BAND and BOR work under openxla",
    lambda: "" if find_spec("torch_xla") else "torch-xla is not installed",
    _install_xla_reduce_ops,
)
