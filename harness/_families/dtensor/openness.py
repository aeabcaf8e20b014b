"""Watches a program run on whole tensors: which ATen ops it takes, and whether PyTorch leaves any result open."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from harness._program.nodes import Inapplicable

# Which of several equal elements these pick is not documented.
_RANKING = {"sort", "topk", "kthvalue", "median", "nanmedian", "mode", "cummax", "cummin"}
_SEARCHED = {"bucketize": "boundaries", "searchsorted": "sorted_sequence"}
_WITH_INFO = {"_linalg_solve_ex", "linalg_inv_ex", "linalg_cholesky_ex"}
_UNINITIALISED = ("empty", "new_empty")
_HEADROOM = 16
_BOOKKEEPING = {"detach", "alias", "lift_fresh"}


class Trace(TorchDispatchMode):
    """Of the forward pass only: under a dispatch mode, the backward pass of `sgn` crashes torch 2.13."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ops: list[Any] = []
        self.dtypes: set[torch.dtype] = set()  # of the results

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import Dynamo, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result, name = op(*arguments, **(keywords or {})), op.overloadpacket.__name__
        if name.startswith(_UNINITIALISED):
            result.zero_()  # or what the memory held would decide, below, whether the case is taken
        given = dict(zip((each.name for each in op._schema.arguments), arguments, strict=False)) | (keywords or {})
        if torch.Tag.nondeterministic_seeded in op.tags and given.get("dropout_p", "attention" not in name):
            raise Inapplicable("it draws random numbers")
        if name in _RANKING and len(op._schema.returns) > 1 and _has_ties(given):
            raise Inapplicable("it picks among equal elements, or leaves their order open")
        if name in _SEARCHED and not torch.is_tensor(given.get("sorter")) and _is_unsorted(given[_SEARCHED[name]]):
            raise Inapplicable("it searches a sequence that is not sorted")
        if name.startswith("max_pool") and tree_leaves(result)[0].isneginf().any():
            raise Inapplicable("a window holds only padding, and the backward pass then writes out of bounds")
        if _is_singular(name, tree_leaves(result)):
            raise Inapplicable("a matrix is singular, or its factorisation failed")
        if "polynomial" in name and any(each.isnan().any() for each in given.values() if torch.is_tensor(each)):
            raise Inapplicable("for a NaN these kernels give an uninitialised value")
        if _writes_twice(name.rstrip("_"), given):
            raise Inapplicable("it writes twice to one place")
        self.ops += [op] * (name not in _BOOKKEEPING)
        self.dtypes |= {each.dtype for each in tree_leaves(result) if isinstance(each, torch.Tensor)}
        check_headroom(tree_leaves(result))
        return result


def check_headroom(values: Iterable[Any]) -> None:
    """The ranks' parts of a sum can be larger than the sum, and overflow where it does not."""
    for each in values:
        if isinstance(each, torch.Tensor) and each.is_floating_point() and each.layout == torch.strided:
            size, most = each.detach().abs(), torch.finfo(each.dtype).max
            if bool(((size > most / _HEADROOM) & (size < most)).any()):
                raise Inapplicable("it comes close to overflowing")


def _is_singular(name: str, results: Sequence[torch.Tensor]) -> bool:
    if name in _WITH_INFO:
        return bool(results[-1].any())
    return ("solve" in name or name == "cholesky_inverse") and not results[0].isfinite().all()


def _is_unsorted(sequence: torch.Tensor) -> bool:
    return not bool((sequence[..., 1:] >= sequence[..., :-1]).all())


def _has_ties(given: Mapping[str, Any]) -> bool:
    if given.get("sorted") is False:
        return True
    if given.get("stable") or not given["self"].dim():
        return False
    ordered = given["self"].double().nan_to_num().movedim(given.get("dim", -1), -1).sort().values
    return bool((ordered[..., 1:] == ordered[..., :-1]).any())


def _writes_twice(name: str, given: Mapping[str, Any]) -> bool:
    overwrites = name in ("scatter", "index_put", "_index_put_impl", "index_copy", "put")
    if not overwrites or given.get("accumulate") or given.get("reduce") or "value" in given:
        return False
    counts, index = torch.zeros(given["self"].shape), given.get("index")
    if name == "scatter":
        counts.scatter_add_(given["dim"], given["index"], torch.ones(given["index"].shape))
    elif index is None:
        torch.ops.aten.index_put_(counts, given["indices"], torch.ones(()), True)
    elif name == "put":
        counts.put_(index, torch.ones(index.shape), True)
    else:
        return bool(index.unique().numel() < index.numel())
    return bool((counts > 1).any())
