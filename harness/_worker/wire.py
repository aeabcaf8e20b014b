"""The messages between driver and workers. They hold only built-in types, so any Python can read them."""

import ctypes
import pickle
import re
import socket
from multiprocessing.connection import Client, Connection
from typing import Any, Literal, TypedDict

CASE_FILE = "case.py"  # the file name of a drawn program
SECRET_VARIABLE = "CONFORM_SECRET"
MAX_RESULT_BYTES = 1 << 30  # from one rank in one round; the driver holds every rank's, twice
REDISTRIBUTE, DECOMPOSITION = "redistribute", "decomposition"  # steps of DTensor that have no sharding rule
USERS_LINE = "The line of yours: "  # follows the stack of a rank that waits
# What a rank sees when its peer has gone: a symptom, never the cause.
PEER_GONE = re.compile(r"Connection (closed|reset)|Broken pipe|Socket closed|remote process exited")


class Setup(TypedDict):
    device: str
    backend: str
    modes: list[str]
    fix: bool
    preload: tuple[str, str] | None  # source and path
    folders: list[str]  # of the user's, to import from
    cache: str  # names this torch build's compile cache
    environment: dict[str, str]  # defaults, which the node's own variables override


class Patch(TypedDict):
    """What to change in torch for one request."""

    fixes: list[str]
    config: dict[str, Any]


class Watch(TypedDict):
    """How to see a pass fire. docs/passes.md explains the keys."""

    functions: list[str]
    shows: str
    against: dict[str, Any]


class Rewrite(TypedDict):
    """The graphs that a pass changed, as text."""

    before: str
    after: str


class Training(TypedDict):
    """What to do with a training file. Only `train` runs on more than one rank."""

    job: Literal["rehearse", "train", "measure"]
    steps: int
    dtype: str
    seed: int
    watched: int  # the step in which modules are watched, or 0
    records: list[list[bytes]]  # to measure, by rank and step


class Request(TypedDict):
    text: str
    path: str  # of a user's own program, else empty
    compile: dict[str, Any] | None
    requires: tuple[str, ...]
    eager_ranks: list[int]
    runs: int
    function: str  # the source of `program`
    reuse: bool  # keep the last request's compiled function, if it is the same
    patch: Patch
    awaited: list[int]  # ranks that get their full time even after another has raised
    watches: dict[str, Watch]  # by pass
    long: bool  # a program of many collectives and kernels
    training: Training | None
    probe: str
    fill: int


class Raised(TypedDict):
    type: str
    message: str
    where: str  # the innermost Python function of torch that the call reached
    origin: str  # the innermost exception of those that wrap each other, as "TYPE in FUNCTION"
    worded_by: str  # the version of Python, if its message may be the interpreter's and not torch's
    line: str  # the user's, as file:line
    step: str  # the line of a drawn program, and for an error of the compiler's, the function that raised it
    traceback: str
    from_tracing: bool  # Dynamo gave up, so the program may still run with graph breaks


class Packed(TypedDict):
    dtype: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    data: bytes  # in logical order


class Reply(TypedDict):
    status: Literal["returned", "raised", "setup", "missing", "oversized", "uncompiled"]
    rounds: list[dict[str, Packed | str | bytes]]  # other values come as their repr
    graphs: list[int]  # how many compiled graphs ran in each round
    replays: int  # of CUDA graphs
    compiles: int
    breaks: list[str]  # of the graph, in a user's file
    gave_up: str  # what Dynamo could not trace, if no graph ran
    fired: dict[str, Rewrite]  # by pass, for the compiled function that ran
    issued: list[Any] | None  # its collectives, if they were recorded
    unrecorded: str  # why they were not, on a backend that should record them
    error: Raised | None
    unfinished_work: bool  # this request left collectives that nothing waited for
    megabytes: int


def pack(tensor: Any, dtype: str, stride: tuple[int, ...]) -> Packed:
    host = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    data = ctypes.string_at(host.data_ptr(), host.nbytes) if host.numel() else b""
    return {"dtype": dtype.removeprefix("torch."), "shape": tuple(host.shape), "stride": tuple(stride), "data": data}


def send(connection: Connection, kind: str, body: Any = None) -> None:
    connection.send_bytes(pickle.dumps((kind, body), protocol=4))


def receive(connection: Connection) -> tuple[str, Any]:
    """Only ever call this on an authenticated connection: it unpickles."""
    kind, body = pickle.loads(connection.recv_bytes())
    return kind, body


def connect(address: str, secret: bytes) -> Connection:
    if address.startswith("/"):
        return Client(address, authkey=secret)
    host, _, port = address.rpartition(":")
    return without_delay(Client((host, int(port)), authkey=secret))


def without_delay(connection: Connection) -> Connection:
    with socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM) as twin:
        twin.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        twin.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return connection
