"""Run by test_fixes.py on two ranks, beside the exported module."""

import unittest

import collective_fixes
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.nn.functional as nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed import all_gather_into_tensor  # imported before the fixes are applied

dist.init_process_group("gloo")
rank = dist.get_rank()
raises = unittest.TestCase().assertRaisesRegex


def gather(out, x):
    all_gather_into_tensor(out, x)


def check(function, shape, join, dim=0):
    blocks = [torch.arange(torch.Size(shape).numel()).view(shape) + 100 * peer for peer in range(2)]
    expected = join(blocks, dim)
    out = torch.zeros_like(expected)
    function(out, blocks[rank])
    assert torch.equal(out, expected)


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True, **options)


check(compiled(gather), (2,), torch.cat)  # a compile before the fixes
collective_fixes.apply()
for join in (torch.cat, torch.stack):
    for function in (gather, compiled(gather), compiled(gather, "inductor")):
        check(function, (2,), join)
    check(compiled(gather), (0, 3), join)
    counter = CompileCounterWithBackend("aot_eager")
    dynamic = compiled(gather, counter, dynamic=True)
    for size in range(3, 9):
        check(dynamic, (size,), join)
    assert counter.frame_count == 1
    for dim in (1, -1):

        def along(out, x, dim=dim):
            funcol.all_gather_tensor_inplace(out, x, gather_dim=dim)

        check(along, (1, 3), join, dim)
        check(compiled(along), (2, 3), join, dim)
check(compiled(gather), (), torch.stack)
check(compiled(gather), (2,), lambda blocks, _: torch.cat(blocks)[None])  # stock torch gets this one right
for function in (
    funcol.all_gather_tensor_inplace,
    compiled(gather),
    compiled(gather, "inductor", dynamic=True),
):
    with raises(ValueError, r"shape \(3,\) and world size 2.*\(6,\).*\(2, 3\).*has shape \(3, 2\)"):
        function(torch.zeros(3, 2), torch.ones(3))


def falls_back(x):
    return funcol.all_reduce(x, "sum", dist.group.WORLD), *nn.all_gather(x)


torch.compiler.reset()
assert [y.tolist() for y in torch.compile(falls_back, backend="eager")(torch.ones(1))] == [[2], [1], [1]]
options, flags = dist.AllreduceOptions(), torch.ones(2, dtype=torch.bool)
dist.group.WORLD.allreduce([flags], options).wait()
assert (flags.view(torch.uint8).tolist(), options.reduceOp == dist.ReduceOp.SUM) == ([1, 1], True)
collective_fixes.revert()
with raises(RuntimeError, "expand"):
    check(compiled(gather), (2,), torch.stack)
dist.destroy_process_group()
