"""One graph that calls every operation that Dynamo traces, which gives each an Inductor case for one compile."""

from contextlib import suppress

from harness._families.base import Space
from harness._families.collective.build import Catalog
from harness._families.dataflow.assembly import Assembly
from harness._families.dataflow.edits import pruned
from harness._families.dataflow.flow import INPUT, Flow, Part
from harness._families.dataflow.strategy import can_call
from harness._program.nodes import Inapplicable


def survey(catalog: Catalog, space: Space, seed: int) -> Flow:
    """Each call is the plainest, with a pointwise step on each side."""
    assembly = Assembly(Flow((), space.world_size, seed=seed), catalog, (), has_function=space.has_function)
    for name in (name for name, op in catalog.items() if op.traced and can_call(space, catalog, name)):
        with suppress(Inapplicable):
            place = assembly.add(Part(INPUT, shape=(2 * space.world_size,)))
            for op in ("shift", name, "scale"):
                place = assembly.add(Part(op, (place,)))
    return pruned(Flow(tuple(assembly.parts), space.world_size, seed=seed))
