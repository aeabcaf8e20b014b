"""What a rank holds of a tensor, and the whole that such parts make. Joining them calls no collective."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

import torch

Pieces = dict[int, torch.Tensor]  # by rank


def part(tensor: Any) -> dict[str, Any] | None:
    if tensor is None:
        return None
    layout = None
    if hasattr(tensor, "placements"):
        mesh = tensor.device_mesh
        layout = {
            "shape": tuple(tensor.shape),
            "ranks": tuple(mesh.mesh.flatten().tolist()),
            "axes": [_axis(*each) for each in zip(tensor.placements, mesh.shape, mesh.get_coordinate(), strict=True)],
        }
        tensor = tensor._local_tensor
    values = (tensor.wait() if hasattr(tensor, "wait") else tensor).detach()
    values = values.to_dense() if values.is_sparse else values
    return {"values": values.to("cpu", copy=True), "layout": layout}


def _axis(placement: Any, size: int, at: int) -> dict[str, Any]:
    kind = "shard" if hasattr(placement, "dim") else getattr(placement, "reduce_op", "replicate")
    if hasattr(placement, "reduce_op") and type(placement).__name__ != "Partial":
        kind = "opaque"  # an embedding's masked rows, say
    dim, factor = getattr(placement, "dim", None), int(getattr(placement, "split_factor", 1))
    return {"kind": kind, "size": size, "at": at, "dim": dim, "factor": factor}


def wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def joined(parts: Mapping[int, Any]) -> Pieces:
    """Each rank's plain tensor, or the whole of its DTensor. Ranks that hold one replica between them share it.

    Raises ValueError if the parts do not fit their placements.
    """
    pieces: Pieces = {}
    replicas: dict[Any, torch.Tensor] = {}
    for rank, each in parts.items():
        if each is None:
            continue
        values, layout = wide(each["values"]), each["layout"]
        if layout is None:
            pieces[rank] = values
            continue
        axes, places = layout["axes"], _places(layout["shape"], layout["axes"])
        if places.numel() != values.numel() or {a["kind"] for a in axes} - {"shard", "replicate", "sum", "avg"}:
            raise ValueError(f"rank {rank}'s part has shape {tuple(values.shape)}, which its placements do not give")
        replica = layout["ranks"], tuple(axis["at"] for axis in axes if axis["kind"] == "replicate")
        whole = pieces[rank] = replicas.setdefault(replica, values.new_zeros(layout["shape"]))
        share = prod(axis["size"] for axis in axes if axis["kind"] == "avg")
        whole.view(-1).index_add_(0, places.flatten(), values.flatten() / share)
    return pieces


def _numbered(shape: Any) -> torch.Tensor:
    return torch.arange(prod(shape)).view(shape)


def _chunk(tensor: torch.Tensor, dim: int, count: int, at: int) -> torch.Tensor:
    chunks = tensor.chunk(count, dim)
    return chunks[at] if at < len(chunks) else tensor.narrow(dim, 0, 0)


def _places(shape: Any, axes: list[dict[str, Any]]) -> torch.Tensor:
    """Where in the flattened whole each element of a DTensor's part lies."""
    places, shards = _numbered(shape), [axis for axis in axes if axis["kind"] == "shard"]
    last = []
    for number, axis in enumerate(shards):
        dim, size, at, factor = axis["dim"], axis["size"], axis["at"], axis["factor"]
        if factor > 1 and factor == prod(later["size"] for later in shards[number + 1 :] if later["dim"] == dim):
            last.append((dim, size, at))  # FSDP2 cuts what tensor parallel has left
        else:
            places = torch.cat([_chunk(each, dim, size, at) for each in places.chunk(factor, dim)], dim)
    for cut in last:
        places = _chunk(places, *cut)
    return places


def locate(wholes: Mapping[str, torch.Tensor], held: Mapping[str, Pieces]) -> dict[str, Pieces | None]:
    """Where shards that were cut by hand lie, going by their first values. None for those that cannot be found.

    Equal values, such as a bias of zeros, follow another parameter of their module, or else the order of the ranks.
    """
    cut = {name: pieces for name, pieces in held.items() if any(p.shape != wholes[name].shape for p in pieces.values())}
    found: dict[str, Pieces | None] = {}
    cuts: dict[str, list[Pieces]] = defaultdict(list)  # by module: the rows that each rank took
    for name in sorted(cut, key=lambda name: -wholes[name].dim()):
        whole, pieces, found[name] = wholes[name], cut[name], None
        first = next(iter(pieces.values()))
        whole = whole.flatten() if first.dim() == 1 else whole
        dims = {
            d for p in pieces.values() if p.dim() == whole.dim() for d, n in enumerate(p.shape) if n != whole.size(d)
        }
        if len(dims) != 1:
            continue
        dim, siblings = dims.pop(), cuts[name.rpartition(".")[0]]
        for rows in (*_by_value(whole, pieces, dim), *siblings, *_by_order(pieces, dim, whole.size(dim))):
            inside = rows.keys() == pieces.keys() and all(bool((r < whole.size(dim)).all()) for r in rows.values())
            if inside and all(torch.equal(whole.index_select(dim, rows[r]), p) for r, p in pieces.items()):
                found[name] = {rank: _numbered(whole.shape).index_select(dim, rows[rank]) for rank in pieces}
                siblings.append(rows)
                break
    return found


def _by_value(whole: torch.Tensor, pieces: Pieces, dim: int) -> Iterator[Pieces]:
    def rows(tensor: torch.Tensor) -> list[tuple[float, ...]]:
        return [tuple(row.flatten().tolist()) for row in tensor.unbind(dim)]

    numbers = {row: at for at, row in enumerate(rows(whole))}
    if len(numbers) == whole.size(dim):
        yield {rank: torch.tensor([numbers.get(row, 0) for row in rows(p)]).long() for rank, p in pieces.items()}


def _by_order(pieces: Pieces, dim: int, length: int) -> Iterator[Pieces]:
    """Neighbouring ranks hold neighbouring shards, or else ranks that are a stride apart do."""
    ranks = sorted(pieces)
    for stride in range(1, len(ranks) + 1):
        rows, start = {}, 0
        for at, rank in enumerate(ranks):
            size = pieces[rank].size(dim)
            rows[rank] = torch.arange(start, start + size)
            if (at + 1) % stride == 0:
                start = (start + size) % length
        yield rows


def replicas(pieces: Pieces, places: Pieces | None, whole: torch.Tensor) -> list[torch.Tensor]:
    """Every copy of a tensor among the ranks. Elements that no rank holds are NaN."""
    distinct = {id(piece): rank for rank, piece in pieces.items()}.values()
    if places is None:
        return [pieces[rank] for rank in distinct]
    copies: list[torch.Tensor] = []
    filled: list[torch.Tensor] = []
    for rank in sorted(distinct):
        where = places[rank].flatten()
        at = next((at for at, mask in enumerate(filled) if not mask[where].any()), len(copies))
        if at == len(copies):
            copies.append(whole.new_full([whole.numel()], torch.nan))
            filled.append(torch.zeros(whole.numel(), dtype=torch.bool))
        copies[at][where], filled[at][where] = pieces[rank].flatten(), True
    for copy, mask in zip(copies[1:], filled[1:], strict=True):
        copy[~mask] = copies[0][~mask]  # a shard that fewer ranks hold than the others
    return [copy.view(whole.shape) for copy in copies]
