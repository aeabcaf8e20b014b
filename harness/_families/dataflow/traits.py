"""What a flow adds to its calls' traits: the steps next to each, and the passes."""

from harness._families.dataflow.calls import GROUP, SPLIT, SUBGROUPS, split_size
from harness._families.dataflow.flow import INPUT, Flow, Part
from harness._families.dataflow.steps import STEPS
from harness._passes import OFF, ON
from harness._program.traits import option_trait, size_traits

_NO_TRAITS = ("fill", "odd_rank")


def flow_traits(flow: Flow) -> set[str]:
    """Those of all its calls."""
    found = {option_trait(name, value) for name, value in flow.options.items() if name not in _NO_TRAITS}
    for name, variant in flow.passes.items():
        found |= {f"pass={name}"} if variant != OFF else set()
        found |= {f"{name}={variant}"} if variant != ON else set()
    found |= {"training"} if any("grad" in part.options for part in flow.parts) else set()
    if any(p.op == "picked" or "odd_layout" in p.options or p.options.get("group") in SUBGROUPS for p in flow.parts):
        found.add("graphs_differ")
    return found | size_traits(flow.world_size, len(flow.calls))


def call_traits(flow: Flow, place: int) -> set[str]:
    """Its own options, and those of the parts that touch it."""
    call, found = flow.parts[place], set[str]()
    neighbours = {"before": call.of, "after": flow.users(place)}
    for side, places in neighbours.items():
        for part in (flow.parts[at] for at in places):
            found |= _options(part) if part.op == INPUT else {f"{side}={part.op if part.op in STEPS else 'call'}"}
    others = [flow.parts[at] for at in flow.call_places if at != place]
    found |= {"source=same"} if any(set(other.of) & set(call.of) for other in others) else set()
    found |= {"lone_member"} if call.options.get(GROUP.name) == SPLIT and split_size(flow.world_size) == 1 else set()
    return found | _options(call)


def step_traits(flow: Flow) -> set[str]:
    return {f"step={part.op}" for part in flow.parts if part.op in STEPS}


def path_traits(flow: Flow) -> set[str]:
    """Which kinds of step stem from which, and what each takes directly."""
    upstream: list[set[str]] = []
    found = set()
    for part in flow.parts:
        kinds = set[str]().union(*(upstream[at] for at in part.of))
        found |= {f"path={kind}>{part.op}" for kind in kinds if part.op in STEPS}
        operands = {flow.parts[at].op for at in part.of if not flow.parts[at].is_call}
        found |= {f"feeds={kind}>{part.op}" for kind in operands if part.op in STEPS}
        upstream.append(kinds | ({part.op} & STEPS.keys()))
    return found


def _options(part: Part) -> set[str]:
    return {option_trait(name, value) for name, value in part.options.items() if name not in (*_NO_TRAITS, "grad")}
