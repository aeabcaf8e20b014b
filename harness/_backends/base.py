"""What a backend must say, and the defaults for one with a process for each rank."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from typing import Any, TypeVar

from harness._patterns import all_hold

T = TypeVar("T")

C10D = "https://github.com/pytorch/pytorch/blob/main/torch/csrc/distributed/c10d/"
COMMON_DTYPES = (
    *("float32", "int64", "bfloat16", "float16", "float64", "int32", "uint8", "int8", "bool"),
    *("complex64", "complex128"),
)


class Unusable(Exception):
    """This backend cannot run here. The message gives the cause and the remedy."""


@dataclass(frozen=True)
class Capability:
    """Calls with all of `traits` may raise an error that `pattern` finds. With no pattern they are not run.

    `always` says that no such call gets through, so a compile is better spent on another.
    """

    traits: tuple[str, ...]
    reason: str
    pattern: str | None
    source: str
    always: bool = False


def warm_compiler(compiler: str, device: Any = "cpu") -> str:
    """Pay the compiler's start-up costs outside any case. Gives the error, if it cannot compile at all.

    No gradient is involved: autograd's threads do not survive a fork.
    """
    import torch
    import torch._dynamo

    import harness._program.prelude  # noqa: F401

    def increment(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    try:
        # The first call that Dynamo inlines makes it import much of torch.distributed.tensor.
        torch.compile(lambda x: increment(x), backend=compiler, dynamic=True)(torch.ones(2, device=device))
        if compiler == "inductor":  # its first loop over a view has sympy load these, which takes half a second
            import_module("sympy.physics.units")
        torch.overrides.get_overridable_functions()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    finally:
        torch.compiler.reset()
    return ""


class Backend:
    """A torch.distributed backend, by `name`, on one kind of device."""

    device: str  # as --device names it
    device_type: str
    default_name: str
    launcher = "processes"  # the template that starts a repro's ranks
    modes: tuple[str, ...] = ("eager", "aot_eager", "inductor")
    nightly_modes: tuple[str, ...] = ("inductor_reorder",)
    ladder: tuple[str, ...] = ("eager", "dynamo", "aot_eager", "aot_eager_decomp_partition", "inductor")
    dtypes: tuple[str, ...] = (*COMMON_DTYPES, *COMMON_DTYPES, "int16")  # mostly refused, so drawn less
    slowness = 1.0  # scales deadlines
    pace = 1.0  # scales the number of cases in a run without a budget
    can_regroup = True
    whole_world = False  # a group needs every device, and no other process may then use one
    costly_groups = False  # then a group is kept after an error if it still works, and refusals are drawn seldom
    has_flight_recorder = False  # that says how far each collective got
    warm_up_error = ""  # why Inductor cannot compile in this process
    reuses_graphs = True  # other data and sizes through a compiled graph are cheap
    set_up_failure = ""  # in a dead worker's log, it blames the way that ranks are run here and not torch

    def __init__(self, name: str | None) -> None:
        self.name = name or self.default_name

    def at(self, world_size: int) -> "Backend":
        """The one that runs a case of so many ranks."""
        return self

    @property
    def preamble(self) -> str:
        """Code that workers and repros run before any of the user's, which may so undo it."""
        return ""

    def give_way(self, users_code: str) -> str:
        """Code that takes back those parts of the preamble that would be in the way of this."""
        return ""

    # In the driver.

    def has_mode(self, mode: str) -> bool:
        return mode in (*self.modes, *self.nightly_modes, *self.ladder)

    def by_default(self, devices: int) -> "Backend":
        """What runs in its place, if the user has chosen nothing."""
        return self

    @property
    def label(self) -> str:
        return f"{self.name} on {self.device_type}"

    @property
    def records_order(self) -> bool:
        return self.name in ("gloo", "nccl")

    def capabilities(self) -> Sequence[Capability]:
        return ()

    def cannot_run(self, traits: Collection[str]) -> str:
        """Why a call with these traits must not even be tried, if so."""
        blocked = (c for c in self.capabilities() if c.pattern is None and all_hold(c.traits, traits))
        return next((capability.reason for capability in blocked), "")

    def surely_refuses(self, traits: Collection[str]) -> bool:
        return any(capability.always and all_hold(capability.traits, traits) for capability in self.capabilities())

    def world_sizes(self, profile: Sequence[int], asked: Sequence[int] | None, devices: int) -> list[int]:
        return sorted(set(asked or profile))

    def world_size_for_files(self, devices: int) -> int:
        """The fewest ranks that can show a mistake in a user's file."""
        return 2

    def parallel_runs(self, world_size: int, devices: int) -> int | None:
        """How many pools fit side by side; None if only cores and memory limit them."""
        return None

    def processes(self, world_size: int) -> int:
        return world_size

    def environment(self, slot: int, slots: int, devices: int) -> dict[str, str]:
        """Variables for the pool that is number `slot` of `slots`."""
        # The second name replaces the first in newer releases.
        return dict.fromkeys(("TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE"), "512")

    def notices(self, devices: int) -> list[str]:
        return []

    # In the interpreter under test.

    def inspect(self) -> dict[str, Any]:
        """Facts for the report, `devices` among them. Raises Unusable."""
        return {"devices": 0}

    def warm(self, modes: Sequence[str]) -> None:
        """Work done once, before workers are forked. It must start no thread and touch no device."""
        import torch  # noqa: F401

    def start_ranks(self, process_rank: int, world_size: int, serve: Callable[[int], None]) -> None:
        serve(process_rank)

    def select_device(self) -> Any:
        import torch

        return torch.device(self.device_type)

    def join(self, rank: int, world_size: int, store: Any) -> Any:
        """Create the default group, and give this rank's device."""
        import torch.distributed as dist

        device = self.select_device()
        # The driver owns every deadline; torch's own would turn a hang into an error or an abort.
        dist.init_process_group(self.name, store=store, rank=rank, world_size=world_size, timeout=timedelta(hours=2))
        return device

    def warm_device(self, device: Any, modes: Sequence[str]) -> None:
        """The warm-up that a fork would not survive. Each worker does it, under the deadline for joining."""

    def group_works(self, device: Any, number: int) -> bool:
        """Whether collectives still run, and meet their peers. All ranks call it with one new `number`."""
        import torch
        import torch.distributed as dist

        if dist.distributed_c10d._world.pg_coalesce_state:  # an error left a coalescing manager open
            return False
        size = dist.get_world_size()
        # A long tensor takes other protocols and more channels than a short one.
        sums = [torch.full((length,), number + dist.get_rank(), device=device) for length in (1, 1 << 17)]
        for tensor in sums:
            dist.all_reduce(tensor)
        self.synchronize()
        return all(bool((tensor == size * number + sum(range(size))).all()) for tensor in sums)

    def once(self, work: Callable[[], object]) -> None:
        """Change what all ranks in this process share. Each of them calls this."""
        work()

    def launch(self, work: Callable[[], T]) -> T:
        return work()

    def materialize(self) -> None:
        """Compute a program's arguments, where they would else become part of its graph."""

    def poison_free_memory(self, device: Any, byte: int) -> None:
        """Fill the blocks that the device's allocator will hand out next."""

    def synchronize(self) -> None:
        pass
