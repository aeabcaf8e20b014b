"""Which ranks take part in a call, and the ways to name them."""

from harness._render.choices import Choices
from harness._render.draft import Draft, Ranks


def choose_members(draft: Draft, choices: Choices, min_size: int) -> Ranks:
    everyone = draft.everyone
    subsets = {"last": everyone[1:], "first": everyone[:-1], "even": everyone[::2]}
    groups = {"world": everyone}
    # A backward pass must reach each collective on all its ranks, which mixed groups cannot promise.
    if draft.grad != "inputs" or draft.collectives == 1:
        for name, ranks in subsets.items():
            if len(ranks) >= min_size and ranks not in groups.values():
                groups[name] = ranks
    return groups[choices.choose("group", list(groups), 0.3 if len(everyone) > 2 else 0.05)]


def process_group(draft: Draft, members: Ranks) -> str:
    if members == draft.everyone:
        return "dist.group.WORLD"
    return _declare(draft, f"subgroup{members}")


def functional_group(draft: Draft, choices: Choices, members: Ranks) -> str:
    """One of the spellings that the functional collectives document."""
    whole = members == draft.everyone
    spellings = ["process_group", "name", "mesh", "mesh_dim", "ranks", *(["nested_ranks"] if whole else [])]
    spelling = choices.choose("group_as", spellings, 0.2)
    if spelling == "mesh":
        return _declare(draft, f"mesh(device, {members})")
    if spelling == "mesh_dim":
        return f"({_declare(draft, f'mesh(device, ({members},))')}, 1)"
    group = process_group(draft, members)
    if spelling == "name":
        return f"{group}.group_name"
    return {"ranks": str(list(members)), "nested_ranks": str([list(members)])}.get(spelling, group)


def _declare(draft: Draft, source: str) -> str:
    return draft.declare("group", source, [None] * draft.world_size)
