"""NCCL's process group as its source reads, on CPU tensors: what it refuses, in which words, and where it takes a
tensor as raw memory. It replaces the kernels of the c10d ops, and uses Gloo only to carry bytes.

A group's first call takes a second, and is logged. A refusal between ncclGroupStart and ncclGroupEnd leaves every
later call of the process queued and never run. STANDIN_WORDING rewords a refusal, and STANDIN_SPOILS plants a fault.
"""

import functools
import os
import pickle
import threading
import time
import traceback
import warnings

import torch
import torch.distributed as dist

NO_SUCH_TYPE = os.environ.get("STANDIN_WORDING", "Input tensor data type is not supported for NCCL process group: ")
OPS = {int(op): name for name, op in dist.ReduceOp.RedOpType.__members__.items()}
COMBINE = {"SUM": torch.add, "PRODUCT": torch.mul, "MIN": torch.fmin, "MAX": torch.fmax}
library = torch.library.Library("c10d", "IMPL")
state = {"open": False, "connected": set(), "generation": 0}
in_flight, recorded = [], []


class Peers:
    def __init__(self, boxed):
        group = dist.ProcessGroup.unbox(boxed)
        self.gloo, self.rank, self.size = group._get_backend(torch.device("cpu")), group.rank(), group.size()
        self.key = state["generation"], group.group_name
        self.is_world = group.group_name == dist.group.WORLD.group_name

    def connect(self):
        if self.key not in state["connected"]:
            state["connected"].add(self.key)
            time.sleep(1)
            if self.rank == 0:
                record("group world" if self.is_world else "group part")  # noqa: F821  (the stand-in passes it)

    def exchange(self, name, *tensors):
        """Every rank's tensors, flat. Ranks that are in different calls wait for ever."""
        self.connect()
        note(self.key[1], name, tensors)
        sent = pickle.dumps((name, [raw(t).view(torch.uint8).numpy().tobytes() if t.numel() else b"" for t in tensors]))
        lengths = torch.zeros(self.size, dtype=torch.int64)
        self.gloo._allgather_base(lengths, torch.tensor([len(sent)])).wait()
        room = int(lengths.max())
        heard = torch.zeros(self.size * room, dtype=torch.uint8)
        self.gloo._allgather_base(heard, torch.frombuffer(bytearray(sent.ljust(room)), dtype=torch.uint8)).wait()
        names, parts = zip(*(pickle.loads(row.numpy().tobytes()) for row in heard.view(self.size, room)), strict=True)
        while len(set(names)) > 1:
            time.sleep(1)
        return parts


def note(group, name, tensors):
    """For the flight recorder. An uneven gather is a broadcast from each rank, which all ranks record alike."""
    kind = "coalesced" if name == "broadcasts" else name if isinstance(name, str) else name[0]
    inputs = {"input_sizes": [list(t.shape) for t in tensors], "input_dtypes": [str(t.dtype) for t in tensors]}
    entry = {"process_group": (group, ""), "profiling_name": f"nccl:{kind}", "time_created_ns": time.time_ns()}
    recorded[:] = [*recorded[-511:], entry | inputs]


def raw(tensor):
    return tensor.data.as_strided((tensor.numel(),), (1,))


def read(data, like):
    return torch.frombuffer(bytearray(data), dtype=like.dtype) if data else torch.empty(0, dtype=like.dtype)


def write(tensor, data):
    raw(tensor).copy_(read(data, tensor) if isinstance(data, bytes) else data)


def check_type(tensor):
    if tensor.dtype == torch.int16 or tensor.is_complex():
        raise TypeError(f"{NO_SUCH_TYPE}{tensor.dtype}")


def check_contiguous(*tensors):
    for tensor in tensors:
        if not (tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)):
            raise ValueError("Tensors must be contiguous")


def check_dense(tensor, message="Tensors must be non-overlapping and dense"):
    if not torch.ops.aten.is_non_overlapping_and_dense(tensor):
        raise ValueError(message)


def as_real(tensor, name="", op=None):
    if tensor.is_complex() and op is not None and OPS[op.op()] not in ("SUM", "AVG", "PREMUL_SUM"):
        raise RuntimeError(f"{name} does not support\x02on complex tensors")
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def reduced(peers, name, tensor, op):
    check_type(tensor)
    how = OPS[op.op()]
    if how in ("BAND", "BOR", "BXOR"):
        raise ValueError(f"Cannot use ReduceOp.{how} with NCCL")
    if how == "PREMUL_SUM" and tensor.dtype == torch.bfloat16:
        raise TypeError("PreMulSum Data type must be half, float, or double")
    if state["open"]:
        return None
    parts = [read(sent, tensor) for (sent,) in peers.exchange((name, tensor.numel()), tensor)]
    if how == "AVG" and not tensor.is_floating_point():
        return functools.reduce(torch.add, parts) // peers.size
    if factor := {"AVG": 1 / peers.size, "PREMUL_SUM": 2.0}.get(how):  # an average scales before it adds
        parts = [part * torch.tensor(factor, dtype=tensor.dtype) for part in parts]
    return functools.reduce(COMBINE.get(how, torch.add), parts)


def moved(peers, name, like, *tensors):
    check_type(like)
    return None if state["open"] else peers.exchange(name, *tensors)


def finished(result):
    """DDP reads its bucket from the future."""
    future = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future)


def kernel(function):
    """The op returns its first argument too, if its schema has two results."""
    schema = getattr(torch.ops.c10d, function.__name__).default._schema
    at = [argument.name for argument in schema.arguments].index("process_group")

    def run(*arguments):
        running = function(Peers(arguments[at]), *arguments[:at], *arguments[at + 1 :])
        work = (running or finished(arguments[0])).boxed()
        return (arguments[0], work) if len(schema.returns) == 2 else work

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl(function.__name__, torch.compiler.disable(run), "CPU")
    return function


def in_nccl_group(function):
    @functools.wraps(function)
    def grouped(*arguments):
        try:
            return function(*arguments)
        except Exception:
            state["open"] = True
            raise

    return grouped


def reduce_in_place(peers, tensor, op):
    if (total := reduced(peers, "all_reduce", tensor, op)) is not None:
        write(tensor, total)


@kernel
def allreduce_(peers, tensors, op, *_):
    check_contiguous(tensor := as_real(tensors[0], "all_reduce", op))
    reduce_in_place(peers, tensor, op)


@kernel
def allreduce_coalesced_(peers, tensors, op, *_):
    for tensor in tensors:
        check_dense(tensor)
    for tensor in tensors:
        reduce_in_place(peers, tensor, op)


@kernel
def reduce_(peers, tensors, op, root, *_):
    check_contiguous(tensor := as_real(tensors[0], "reduce", op))
    if (total := reduced(peers, "reduce", tensor, op)) is not None and peers.rank == root:
        write(tensor, total)


@kernel
def broadcast_(peers, tensors, root, *_):
    check_contiguous(tensor := as_real(tensors[0]))
    if parts := moved(peers, "broadcast", tensor, tensor):
        write(tensor, parts[root][0])


@kernel
def allgather_(peers, outputs, inputs, *_):
    check_contiguous(inputs[0])
    if len({output.shape for output in outputs[0]}) > 1:
        parts = in_nccl_group(moved)(peers, "broadcasts", inputs[0], inputs[0])
        for output, (sent,) in zip(outputs[0], parts or (), strict=False):
            write(output, sent)
        return
    parts = moved(peers, "all_gather", inputs[0], inputs[0].contiguous())
    for output, (sent,) in zip(outputs[0], parts or (), strict=False):
        output.data.copy_(read(sent, output).view(output.shape))


def gather_flat(peers, output, input):
    if parts := moved(peers, "all_gather", input, input):
        write(output, b"".join(sent for (sent,) in parts))
        if os.environ.get("STANDIN_SPOILS") == "all_gather" and not input.is_contiguous():
            raw(output)[-1] += 1
        if os.environ.get("STANDIN_SPOILS") == "stale":
            read_too_early(raw(output).view(torch.uint8))


def read_too_early(result):
    """From the second time on, the result is read from a reused block before it is written there."""
    block, right = torch.standin_block[: len(result)], result.clone()
    if state.get("written"):
        result.copy_(block)
    state["written"] = block.copy_(right) is block


@kernel
def _allgather_base_(peers, output, input, *_):
    check_contiguous(input, output)
    if input.dtype != output.dtype:
        raise TypeError("output tensor must have the same type as input tensor")
    if input.numel() * peers.size != output.numel():
        raise ValueError("output tensor size must be equal to world_size times input tensor size")
    gather_flat(peers, output, input)


@kernel
def allgather_into_tensor_coalesced_(peers, outputs, inputs, *_):
    for output, input in zip(outputs, inputs, strict=True):
        gather_flat(peers, output, input)


@kernel
def allgather_coalesced_(peers, *_):
    raise NotImplementedError("ProcessGroupNCCL does not support allgather_coalesced")


def scatter_flat(peers, output, input, op):
    if (total := reduced(peers, "reduce_scatter", input, op)) is not None:
        write(output, total.view(peers.size, output.numel())[peers.rank])


@kernel
def reduce_scatter_(peers, outputs, inputs, op, *_):
    check_contiguous(outputs[0])
    scatter_flat(peers, outputs[0].contiguous(), torch.stack(inputs[0]).contiguous(), op)


@kernel
def _reduce_scatter_base_(peers, output, input, op, *_):
    if input.dtype != output.dtype:
        raise TypeError("input tensor must be the same type as the output tensor.")
    if input.numel() != output.numel() * peers.size:
        raise ValueError("input tensor must be the same size as output size times world size")
    scatter_flat(peers, output, input, op)


@kernel
def reduce_scatter_tensor_coalesced_(peers, outputs, inputs, op, *_):
    for output, input in zip(outputs, inputs, strict=True):
        scatter_flat(peers, output, input, op)


@kernel
def gather_(peers, outputs, inputs, root, *_):
    check_contiguous(inputs[0])
    if (parts := moved(peers, "gather", inputs[0], inputs[0])) and peers.rank == root:
        for peer, (output, (sent,)) in enumerate(zip(outputs[0], parts, strict=True)):
            output.data.copy_(inputs[0]) if peer == root else write(output, sent)


@kernel
def scatter_(peers, outputs, inputs, root, *_):
    if parts := moved(peers, "scatter", outputs[0], *(inputs[0] if peers.rank == root else ())):
        own = peers.rank == root
        outputs[0].data.copy_(inputs[0][root]) if own else write(outputs[0], parts[root][peers.rank])


@kernel
def alltoall_(peers, outputs, inputs, *_):
    check_contiguous(*outputs, *inputs)
    for output, sent in zip(outputs, moved(peers, "all_to_all", inputs[0], *inputs) or (), strict=False):
        write(output, sent[peers.rank])


@kernel
def alltoall_base_(peers, output, input, output_splits, input_splits, *_):
    check_contiguous(output, input)
    if input.dtype != output.dtype:
        os.abort()  # in place of writing past the end of the output
    if any(splits and sum(splits) != len(each) for splits, each in ((input_splits, input), (output_splits, output))):
        raise RuntimeError("Split sizes doesn't match total dim 0 size")
    rows = raw(input).view(input.shape)
    pieces = rows.split(input_splits) if input_splits else rows.tensor_split(peers.size)
    if parts := moved(peers, "all_to_all", input, *pieces):
        write(output, b"".join(sent[peers.rank] for sent in parts))


@kernel
def barrier(peers, *_):
    moved(peers, "barrier", torch.ones(1))


def point_to_point(method, peers, tensor, peer):
    batched = any(frame.f_code.co_name == "batch_isend_irecv" for frame, _ in traceback.walk_stack(None))
    (in_nccl_group(check_dense) if batched else check_dense)(
        tensor, "Tensors for P2P must be non-overlapping and dense"
    )
    peers.connect()
    in_nccl_group(check_type)(tensor)
    if state["open"] or not tensor.numel():
        return None
    work, done = method([raw(tensor).view(torch.uint8)], peer, 0), torch.futures.Future()

    def finish():
        work.wait()
        done.set_result([])

    in_flight.append(threading.Thread(target=finish, daemon=True))
    in_flight[-1].start()
    return torch._C._distributed_c10d._create_work_from_future(done)


def synchronize():
    """A send that nobody receives keeps the device busy for ever."""
    while in_flight:
        in_flight.pop().join()


@kernel
def send(peers, tensors, peer, *_):
    return point_to_point(peers.gloo.send, peers, tensors[0], peer)


@kernel
def recv_(peers, tensors, peer, *_):
    return point_to_point(peers.gloo.recv, peers, tensors[0], peer)


torch.cuda.synchronize = synchronize
torch._C._distributed_c10d._dump_nccl_trace = lambda **_: pickle.dumps({"entries": recorded})
