"""Empties what DTensor remembers of earlier cases.

Its caches hold meshes, whose groups may be gone, and a fault in their keys would show in a case whose repro passes.
"""

import sys
from contextlib import suppress
from operator import attrgetter

from harness.fixes._dtensor_caches import forget_choices

_PROPAGATOR = "DTensor._op_dispatcher.sharding_propagator"
_CLEARERS = (  # all threads share these, and each release has some of them
    f"{_PROPAGATOR}._propagate_tensor_meta_cached.cache_clear",
    f"{_PROPAGATOR}._propagate_tensor_meta.cache_clear",
    "_redistribute._gen_transform_infos.cache_clear",
    "_redistribute.clear_redistribute_planner_cache",
    "_collective_utils.MeshTopoInfo.build_from_mesh.cache_clear",
)


def clear_dtensor_caches() -> None:
    if package := sys.modules.get("torch.distributed.tensor"):
        forget_choices()
        for clearer in _CLEARERS:
            with suppress(AttributeError):
                attrgetter(clearer)(package)()
        # An error inside `loss_parallel` leaves it on.
        handlers = package.DTensor._op_dispatcher._custom_op_handlers
        for op in [op for op, handler in handlers.items() if handler.__module__.endswith("parallel.loss")]:
            del handlers[op]
