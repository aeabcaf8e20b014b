"""The mutants, as a --preload file."""

import torch
import torch.distributed as dist
from planting import after, floats, kernel, spoil, spoil_last, swap, traced

GATHER_INTO, SCATTER_FROM = "_allgather_base all_gather_single", "_reduce_scatter_base reduce_scatter_single"
ALL_TO_ALL, Op = "alltoall_base all_to_all_single", dist.ReduceOp

after("order_past_two_ranks", "allgather", lambda t, g, o: g.size() > 2, swap)
after(
    "loses_negative_zero",
    "broadcast",
    lambda t, g, o: floats(t) and bool((t == 0).any()),
    lambda t: t.add_(0.0),
)
after(
    "nan_becomes_zero",
    "scatter",
    lambda t, g, o: floats(t) and bool(t.isnan().any()),
    lambda t, *_: t.nan_to_num_(),
)
after(
    "int64_through_double",
    GATHER_INTO,
    lambda t, g, o: t.dtype == torch.int64,
    lambda t, _: t.copy_(t.double()),
)
after(
    "double_through_float",
    "gather",
    lambda t, g, o: t.dtype == torch.float64,
    lambda t, *_: t.copy_(t.float()),
)
after("tail_past_vector_width", "allreduce", lambda t, g, o: t.dim() and t.shape[-1] > 16, spoil_last)
after("tail_past_chunk", ALL_TO_ALL, lambda t, g, o: t.numel() > 65_536, spoil_last)
after("min_is_wrong", "reduce", lambda t, g, o: o.reduceOp == Op.MIN, spoil_last)
after("xor_is_wrong", "allreduce_coalesced", lambda t, g, o: o.reduceOp == Op.BXOR, spoil_last)
after("input_is_scratch", SCATTER_FROM, lambda t, g, o: t.dim() > 2, lambda _, x: spoil_last(x))
after("root_in_subgroup", "broadcast", lambda t, g, o: dist.get_global_rank(g, 0) and g.size() > 1, spoil_last)
after("last_root", "scatter", lambda t, g, o: o.rootRank == 2, spoil_last)
after("async_is_stale", "reduce_scatter", lambda t, g, o: o.asyncOp, spoil_last)
after("storage_offset", "alltoall", lambda t, g, o: t.storage_offset() and t.is_contiguous(), spoil_last)
after(
    "writes_before_view",
    "allgather_coalesced",
    lambda t, g, o: t.storage_offset(),
    lambda t, *_: spoil(t.as_strided((), (), 0)),
)
after("scalar_reduce", "allreduce", lambda t, g, o: t.dim() == 0, spoil)
# These two share their operation with a known fault of strides, and the second its layout too.
after(
    "dense_transposed",
    "reduce",
    lambda t, g, o: t.dim() == 2 and t.t().is_contiguous() and not t.is_contiguous(),
    spoil_last,
)
after(
    "stepped_input_changed",
    "scatter",
    lambda t, g, o: not t.is_contiguous(),
    lambda _, *xs: [spoil_last(x) for x in xs],
)

kernel(
    "half_overflows",
    "all_gather_into_tensor",
    lambda x, *_: x.dtype == torch.float16,
    lambda y: y.clamp(-6e4, 6e4),
)
kernel(
    "subnormals_flushed",
    "broadcast",
    lambda x, *_: floats(x),
    lambda y: y.where(y.abs() >= torch.finfo(y.dtype).tiny, y * 0),
)
kernel(
    "average_drifts",
    "all_reduce",
    lambda x, op, *_: op == "avg" and floats(x),
    lambda y: y * (1 + 16 * torch.finfo(y.dtype).eps),
)
kernel(
    "uneven_splits",
    "all_to_all_single",
    lambda x, out, *_: len(set(out)) > 1 and min(out) > 0,
    lambda y: y.flip(0),
)
kernel("second_of_coalesced", "all_reduce_coalesced", lambda x, op, *_: op == "product", spoil_last)
kernel("conjugated", "reduce_scatter_tensor", lambda x, *_: x.is_complex(), lambda y: y.conj())
kernel("int8_unsigned", "all_gather_into_tensor_coalesced", lambda x, *_: x.dtype == torch.int8, torch.abs)
kernel("inductor_in_place", "all_reduce_", lambda x, *_: x.dim() > 1, spoil_last)

traced(
    "scatter_dim_compiled",
    "reduce_scatter_single reduce_scatter_tensor",
    lambda x, op, dim, *_: dim < 0,
    lambda f, *_: f().flip(-1),
)
traced(
    "stepped_only_compiled",
    "all_reduce_inplace",
    lambda x, *_: not x.is_contiguous(),
    lambda f, x, *_: spoil_last(f()),
)
traced(
    "list_order_compiled",
    "all_gather_inplace",
    lambda outs, x, *_: x.dim() == 4,
    lambda f, outs, *_: (f(), swap(outs[0], outs[-1])),
)
traced(
    "input_changed_compiled",
    "all_to_all_inplace",
    lambda out, x, *_: not floats(x),
    lambda f, out, x, *_: (f(), spoil(x)),
)
traced(
    "gradient_doubled",
    "all_to_all_single",
    lambda x, *_: x.requires_grad,
    lambda f, *_: (lambda y: 2 * y - y.detach())(f()),
)
traced("dtype_widened", "broadcast", lambda x, *_: x.dtype == torch.bfloat16, lambda f, *_: f().float())
traced(
    "stack_hides_a_wrong_concat",
    "all_gather_tensor_inplace",
    lambda out, x, *_: out.dim() == x.dim() == 3,
    lambda f, *_: spoil_last(f()),
)
traced(
    "breaks_the_graph",
    "permute_tensor",
    lambda x, order, *_: order[0] == 0,
    lambda f, *_: (print(end=""), f())[1],
)
