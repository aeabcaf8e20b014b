"""The kinds of graph that passes are written for. passes.toml names those that provoke each pass."""

from collections.abc import Callable
from contextlib import suppress

from harness._families.dataflow.calls import GROUP, SPLIT, TWIN
from harness._families.dataflow.sketch import Sketch
from harness._program.nodes import Inapplicable
from harness._weights import ORDINARY, RARE, UNLIKE

GATHER, SCATTER, REDUCE = "funcol.all_gather_tensor", "funcol.reduce_scatter_tensor", "funcol.all_reduce"


def run(sketch: Sketch, op: str = "") -> None:
    """Like calls that could share a bucket, and among them some that must not: by op, dtype, group or option."""
    op, made = op or sketch.one_of(sketch.ops), list[int]()
    shape, dtype = sketch.shape() if sketch.happens(ORDINARY) else (), sketch.dtype
    for _ in range(sketch.one_of((3, 2, 4, 5))):
        unlike = sketch.one_of(("options", "group", "dtype", "op")) if made and sketch.happens(UNLIKE) else ""
        name = sketch.one_of(sketch.ops) if unlike == "op" else op
        with suppress(Inapplicable):
            operand = sketch.operand(name, shape, sketch.other_dtype() if unlike == "dtype" else dtype)
            like = sketch.options_of(made[0]) if made and name == op else None
            if unlike == "group":
                like = {**(like or {}), GROUP.name: sketch.one_of((SPLIT, TWIN))}
            made.append(sketch.call(name, operand, like=like, changed=unlike == "options"))
            if sketch.happens(RARE):
                sketch.any_step(made[-1])
    for place in made:
        sketch.maybe_step(place)


def joined(sketch: Sketch, op: str = "") -> None:
    """Like calls whose results are combined."""
    op, shape, dtype = op or sketch.one_of(sketch.ops), sketch.shape(), sketch.dtype
    operand = sketch.operand(op, shape, dtype)
    total = first = sketch.call(op, operand)
    for _ in range(sketch.one_of((1, 2, 3))):
        operand = operand if sketch.happens(RARE) else sketch.operand(op, shape, dtype)
        other = sketch.call(op, operand, like=sketch.options_of(first), changed=sketch.happens(RARE))
        # Passes rewrite what is linear.
        total = sketch.step(
            sketch.one_of(sketch.joins if sketch.happens(RARE) else ("add", "add", "add_alpha", "sub")), total, other
        )
    sketch.maybe_step(total)


def mixed(sketch: Sketch) -> None:
    """Calls that need not be alike, and so can take many options."""
    for _ in range(sketch.one_of((3, 2, 4))):
        with suppress(Inapplicable):
            op = sketch.one_of(sketch.ops)
            sketch.maybe_step(sketch.call(op, sketch.operand(op), changed=True))


def fsdp(sketch: Sketch) -> None:
    """Each layer gathers its weight, perhaps in a narrower dtype. Its gradient is scattered, by autograd or by hand."""
    width, dtype = 2 * sketch.size, sketch.dtype if "float" in sketch.dtype else "float32"
    narrow = sketch.other_dtype() if sketch.happens(RARE) else dtype
    shards = [sketch.input((2, width), dtype, bits=True) for _ in range(sketch.one_of((2, 3, 4)))]

    def gathered(shard: int) -> int:
        weight = sketch.call(GATHER, shard if narrow == dtype else sketch.step("cast", shard, dtype=narrow), like={})
        return weight if narrow == dtype else sketch.step("cast", weight, dtype=dtype)

    prefetched = {shard: gathered(shard) for shard in shards} if sketch.happens(ORDINARY) else {}
    activations = [sketch.input((3, width), dtype, bits=True)]
    for shard in shards:
        hidden = sketch.step("matmul", activations[-1], prefetched[shard] if prefetched else gathered(shard))
        activations.append(sketch.step("relu", hidden) if sketch.happens(RARE) else hidden)
    op = {"reduce": sketch.one_of(("sum", "avg"))} if sketch.size.bit_count() == 1 else {}
    for hidden in reversed(activations[:-1]) if not sketch.training else ():
        gradient = sketch.step("matmul", sketch.step("transposed", hidden), sketch.input((3, width), dtype, bits=True))
        sketch.maybe_step(sketch.call(SCATTER, gradient, like=op))


def tensor_parallel(sketch: Sketch) -> None:
    """A column-parallel and a row-parallel matmul, ended by an all-reduce, or between a gather and a scatter."""
    dtype, by_sequence = sketch.dtype if "float" in sketch.dtype else "float32", sketch.happens(ORDINARY)
    stream = sketch.input((2 * sketch.size, 4), dtype, bits=True)
    for _ in range(sketch.one_of((2, 1, 3))):
        hidden = sketch.call(GATHER, stream, like={}) if by_sequence else stream
        hidden = sketch.maybe_step(sketch.step("matmul", hidden, sketch.input((4, 2), dtype, bits=True)), keep=True)
        partial = sketch.step("matmul", hidden, sketch.input((2, 4), dtype, bits=True))
        if sketch.happens(RARE):
            sketch.any_step(partial)
        stream = sketch.step("add", stream, sketch.call(SCATTER if by_sequence else REDUCE, partial, like={}))


def ddp(sketch: Sketch) -> None:
    """Gradients are divided and all-reduced, and nothing else uses the results."""
    for _ in range(sketch.one_of((3, 2, 4, 5))):
        unlike = sketch.one_of(("options", "dtype", "divisor")) if sketch.happens(RARE) else ""
        gradient = sketch.operand(REDUCE, dtype=sketch.other_dtype() if unlike == "dtype" else sketch.dtype)
        divided = sketch.step("quarter" if unlike == "divisor" else "halve", gradient)
        sketch.call(REDUCE, divided, like={}, changed=unlike == "options")


def gram(sketch: Sketch) -> None:
    """An orthogonalising optimizer's step: it gathers a matrix, works on it whole, and keeps its own rows."""
    whole = sketch.call(GATHER, sketch.input((2, 3), "float32", bits=True), like={})
    other = sketch.maybe_step(sketch.step("scale", whole), keep=True)
    terms = [sketch.step("matmul", each, sketch.step("gram", each)) for each in (whole, other)]
    sketch.maybe_step(sketch.step("own_chunk", sketch.step(sketch.one_of(("add", "add_alpha", "sub")), *terms)))


MOTIFS: dict[str, Callable[..., None]] = {
    motif.__name__: motif for motif in (run, joined, mixed, fsdp, tensor_parallel, ddp, gram)
}
