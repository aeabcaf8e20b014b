"""The ways to run a program, and the verdicts that a run can get."""

from typing import Any, Literal

Verdict = Literal["wrong", "accepted", "crash", "hang", "error", "graph-break", "unknown", "unsupported", "pass"]
# Worst first: reports sort by this.
VERDICTS: tuple[Verdict, ...] = Verdict.__args__  # type: ignore[attr-defined]

EAGER = "eager"
CUDA_GRAPHS = "inductor_cudagraphs"

# Mode -> the arguments of torch.compile, cheapest first.
COMPILED: dict[str, dict[str, Any]] = {
    "dynamo": {"backend": "eager"},
    "aot_eager": {"backend": "aot_eager"},
    "aot_eager_decomp_partition": {"backend": "aot_eager_decomp_partition"},
    "openxla": {"backend": "openxla"},
    "inductor": {"backend": "inductor"},
    "inductor_reorder": {"backend": "inductor", "options": {"reorder_for_compute_comm_overlap": True}},
    CUDA_GRAPHS: {"backend": "inductor", "mode": "reduce-overhead"},
}
MODES = (EAGER, *COMPILED)
ON_CPU = {CUDA_GRAPHS: "inductor", "openxla": "aot_eager"}  # the nearest to a mode of another device
# From this release the list of reordering passes is empty by default, and torch's config recommends these.
_NO_DEFAULT_REORDERING = (2, 10)
_REORDERING = [
    "reorder_communication_preserving_peak_memory",
    "sink_waits_iterative",
    "reorder_communication_preserving_peak_memory",
]

# A case's `dynamic` option -> torch.compile's `dynamic` argument.
DYNAMIC = {"static": False, "dynamic": True, "automatic": None}


def uses_inductor(mode: str) -> bool:
    return mode.startswith("inductor")


def compile_arguments(mode: str, dynamic: str, fullgraph: bool, torch: str) -> dict[str, Any] | None:
    if mode == EAGER:
        return None
    arguments = {**COMPILED[mode], "fullgraph": fullgraph, "dynamic": DYNAMIC[dynamic]}
    if mode == "inductor_reorder" and tuple(map(int, torch.split(".")[:2])) >= _NO_DEFAULT_REORDERING:
        arguments["options"] = {**arguments["options"], "reorder_for_compute_comm_overlap_passes": _REORDERING}
    return arguments


def runs_needed(mode: str) -> int:
    """CUDA graphs warm up on the first run, record on the second and replay from the third."""
    return 3 if mode == CUDA_GRAPHS else 1
