"""This family's flows, as a Hypothesis strategy: some passes, the motifs that provoke them, and others around those."""

from contextlib import suppress
from dataclasses import replace

from hypothesis import strategies as st

from harness import _weights as weights
from harness._families.base import Space
from harness._families.chance import happens, one_of
from harness._families.collective.build import Catalog
from harness._families.dataflow.edits import pruned
from harness._families.dataflow.flow import Flow
from harness._families.dataflow.motifs import MOTIFS
from harness._families.dataflow.sketch import Sketch
from harness._passes import OFF, Passes
from harness._program.nodes import Inapplicable, Value

_BACKGROUND = ("mixed", "run", "mixed", "joined", "run", "fsdp", "tensor_parallel", "ddp")


def flows(catalog: Catalog, passes: Passes, space: Space) -> st.SearchStrategy[Flow]:
    @st.composite
    def flow(draw: st.DrawFn) -> Flow:  # a closure, as Hypothesis prints a strategy's arguments at a redraw
        return _flow(draw, catalog, passes, space)

    return flow()


def _flow(draw: st.DrawFn, catalog: Catalog, passes: Passes, space: Space) -> Flow:
    aimed = _aimed(draw, passes, space)
    short = any(passes[name].short for name in aimed)
    kinds = [passes[name].graphs for name in aimed if passes[name].graphs != "any"]
    training = kinds[0] == "training" if kinds else not short and happens(draw, weights.TRAINING)
    chosen = _switched(draw, passes, space, aimed, "training" if training else "inference")
    traced = {op for name in chosen for op in passes[name].traces}
    ops = [name for name, op in catalog.items() if (op.traced or name in traced) and can_call(space, catalog, name)]
    flow = Flow((), space.world_size, _options(draw, space), chosen, one_of(draw, range(50)))
    sketch = Sketch(draw, space, flow, catalog, ops, training=training)
    length = one_of(draw, weights.SHORT_LENGTHS if short or "dynamic" in flow.options else weights.LENGTHS)
    motifs = [(one_of(draw, tuple(passes[n].provoked_by)), passes[n].narrow) for n in aimed if passes[n].provoked_by]
    for turn in range(max(length, len(motifs)) if ops else 0):
        if turn >= len(motifs) and sketch.calls >= length:
            break
        motif, narrow = motifs[turn] if turn < len(motifs) else (one_of(draw, _BACKGROUND), False)
        name, _, op = motif.partition(":")
        sketch.begin_motif(narrow=narrow)
        with suppress(Inapplicable):
            MOTIFS[name](sketch, *[op] * bool(op))
    return pruned(replace(flow, parts=sketch.finished()))


def can_call(space: Space, catalog: Catalog, name: str) -> bool:
    return space.runnable(f"op={name}") and space.has_function(catalog[name].function)


def _aimed(draw: st.DrawFn, passes: Passes, space: Space) -> list[str]:
    """Of the wanted passes, a few that one kind of graph can serve."""
    wanted, aimed = [name for name in space.passes if name in space.wanted] or list(space.passes), list[str]()
    for _ in range(weights.PASSES_AIMED_AT if wanted else 0):
        name = one_of(draw, tuple(wanted))
        clash = {passes[each].graphs for each in (*aimed, name)} >= {"training", "inference"}
        aimed += [name] * (name not in aimed and not clash)
    return aimed


def _switched(draw: st.DrawFn, passes: Passes, space: Space, aimed: list[str], graph: str) -> dict[str, str]:
    """Passes meet in users' configs, so others join those aimed at, and a default one is sometimes off."""
    chosen: dict[str, str] = {}
    further = weights.FURTHER_PASS / (3 if any(passes[name].short for name in aimed) else 1)
    for name, variants in sorted(space.passes.items()):
        if passes[name].graphs not in ("any", graph):
            continue
        if passes[name].by_default:
            costly = passes[name].costly  # Hypothesis favours what does not happen
            off = not happens(draw, weights.COSTLY_ON) if costly else happens(draw, weights.DEFAULT_OFF)
            chosen |= {name: OFF} if off and name not in aimed else {}
        elif name in aimed or (not passes[name].short and happens(draw, further)):
            chosen[name] = one_of(draw, tuple(variants))
    return chosen


def _options(draw: st.DrawFn, space: Space) -> dict[str, Value]:
    chosen: dict[str, Value] = {}
    if happens(draw, weights.DYNAMIC):
        chosen |= {"dynamic": "dynamic"} | ({"reuse": "sizes"} if happens(draw, weights.AIM) else {})
    if space.world_size > 1 and happens(draw, weights.AIM):
        chosen["late"] = "yes"
    if odd := one_of(draw, range(space.world_size)):
        chosen["odd_rank"] = odd
    return dict(sorted(chosen.items()))
