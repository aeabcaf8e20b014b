"""Renders a case: runs each case file's description, then adds what every operation gets."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod

import torch

from harness._case import COMPILED_FOR, MAX_ELEMENTS, Call, Case, Shape, parse_shapes
from harness._catalog import Collective
from harness._render import steps
from harness._render.choices import Choices, Inapplicable, Picker
from harness._render.draft import Draft, Variable
from harness._render.lineage import shares_storage
from harness._render.observation import Observation, observe
from harness._render.program import Program, Refusal
from harness._render.semantics import Semantics
from harness._render.site import Site
from harness._render.source import compiled_function, program_text
from harness._render.values import kind
from harness._traits import option_trait

LARGE = 4096  # elements in one block

_DOCUMENTED = Semantics()
_REUSE_CHANCE = {"static": 0.12, "dynamic": 0.4, "automatic": 0.9}  # automatic shapes start at a second call
_STRIDE_TRAITS = {"strided", "gaps", "mixed_strides"}
_LAYOUT_REFUSAL = Refusal(
    "this memory layout is refused",
    r"must be contiguous|to be contiguous|non-?contiguous|non-overlapping and dense|is_contiguous"
    r"|more than one element of the written-to tensor|last dimension with stride 1",
)


def render(
    case: Case,
    catalog: Mapping[str, Collective],
    picker: Callable[[int | None], Picker] | None = None,
    semantics: Semantics = _DOCUMENTED,
) -> Program:
    """Raises Inapplicable if the case has no exact result. `Program.case` drops options that had no effect.

    With `picker`, options are drawn instead of read; it gets a call's index, or None for the whole case.
    """
    ops = [catalog[call.op] for call in case.calls]
    if any(case.world_size < op.min_size for op in ops) or any(prod(c.shape) > MAX_ELEMENTS for c in case.calls):
        raise Inapplicable("too few ranks, or too many elements")
    shared = Choices(case.options, picker(None) if picker else None)
    own = [Choices(call.options, picker(at) if picker else None) for at, call in enumerate(case.calls)]
    dynamic = shared.choose("dynamic", ("static", "dynamic", "automatic"), 0.3)
    resizable = any(size > 1 for call in case.calls for size in call.shape)
    reuse = shared.choose("reuse", ["once", "values", *(["sizes"] * resizable)], _REUSE_CHANCE[dynamic])
    late = case.world_size > 1 and shared.flag("late", 0.04)

    # A late rank shows only on a second call, when no rank is compiling any more.
    rounds = 3 if reuse != "once" else 2 if late else 1
    first, traits = _render_round(case, ops, shared, own, 0, late, semantics)
    draft = first.draft
    calls = tuple(Call(c.op, c.shape, dict(sorted(o.taken.items()))) for c, o in zip(case.calls, own, strict=True))
    observations = [first]
    more = {at: [_grow(c.shape, at if reuse == "sizes" else 0) for c in calls] for at in range(1, rounds)}
    if earlier := str(case.options.get(COMPILED_FOR, "")):  # never drawn; see Bench.check
        shared.choose(COMPILED_FOR, ["", earlier])
        more[rounds] = parse_shapes(earlier)
    for at, shapes in more.items() if not draft.must_reject else ():
        if len(shapes) != len(calls):
            raise Inapplicable("the earlier call was of another program")
        resized = tuple(replace(call, shape=shape) for call, shape in zip(calls, shapes, strict=True))
        replayed = [Choices(call.options) for call in calls]
        later, later_traits = _render_round(replace(case, calls=resized), ops, shared, replayed, at, late, semantics)
        if (later.draft.body, later.lines) != (draft.body, first.lines):
            raise Inapplicable("the later call would need another program")
        draft.traits |= later.draft.traits
        traits = [a | b for a, b in zip(traits, later_traits, strict=True)]
        observations.insert(0 if at == rounds else at, later)

    active = {rank for line in draft.body for rank in line.ranks}
    mixed = len(active) > 1 and shared.flag("odd_eager", 0.06)
    eager_ranks = frozenset([draft.odd_rank] if mixed else [])
    case = replace(case, calls=calls, options=dict(sorted(shared.taken.items())))
    if "rank" in first.body_names or any(line.ranks != draft.everyone for line in draft.body):
        draft.traits.add("ranks_differ")
    common = {*draft.traits, *case_traits(case), f"kind={kind(draft.dtype)}"}
    return Program(
        op=case.calls[-1].op,
        text=program_text(observations),
        world_size=case.world_size,
        spec=case.to_json(),
        expected=[[each.expected[rank] for each in observations] for rank in draft.everyone],
        case=case,
        traits=[frozenset({*common, *found, *call_traits(call)}) for found, call in zip(traits, calls, strict=True)],
        offered=[choices.offered for choices in (*own, shared)],
        graph=compiled_function(first),
        dynamic=dynamic,
        feeders=[frozenset(each) for each in draft.lineage.feeders],
        must_reject=draft.must_reject,
        rejecting=tuple(sorted(draft.rejecting)),
        refusals=tuple(dict.fromkeys(draft.refusals)),
        requires=tuple(dict.fromkeys(draft.requires)),
        traceable=not any("untraced" in found for found in traits),
        breaks_graph="breaks_graph" in common,
        eager_ranks=eager_ranks,
        idle_ranks=frozenset(draft.everyone) - active,
        partly_eager=mixed or bool(draft.outside),
    )


def render_if_applicable(case: Case, catalog: Mapping[str, Collective]) -> Program | None:
    try:
        return render(case, catalog)
    except Inapplicable:
        return None


def case_traits(case: Case) -> set[str]:
    """The traits that can be read off the record, without rendering it."""
    traits = {option_trait(*option) for option in case.options.items()} | {f"dtype={case.dtype}"}
    traits |= {"one_rank"} if case.world_size == 1 else {"many_ranks"} if case.world_size > 2 else set()
    return traits | ({"several_calls"} if len(case.calls) > 1 else set())


def call_traits(call: Call) -> set[str]:
    count = prod(call.shape)
    shape = {
        "scalar": not call.shape,
        "empty": count == 0,
        "large": count >= LARGE,
        "unit_dim": 1 in call.shape,
    }
    shape |= {"multi_dim": len(call.shape) > 1, "long": max(call.shape, default=0) > 2}
    traits = {name for name, present in shape.items() if present}
    return traits | {f"op={call.op}", *(option_trait(*option) for option in call.options.items())}


def _grow(shape: Shape, by: int) -> Shape:
    """Sizes 0 and 1 stay, since Dynamo compiles for them separately."""
    return tuple(size + by if size > 1 else size for size in shape)


def _render_round(
    case: Case, ops: list[Collective], shared: Choices, own: list[Choices], at: int, late: bool, semantics: Semantics
) -> tuple[Observation, list[set[str]]]:
    draft = Draft(case.world_size, getattr(torch, case.dtype), shared, case.seed, at, len(ops), semantics)
    draft.reused = "reuse" in shared.taken or late
    if kind(draft.dtype) == "float":
        through = all(op.differentiable for op in ops)
        # Training graphs go through more passes, most of which act on several calls.
        chance = 0.55 if len(ops) > 1 else 0.45 if through else 0.2
        draft.grad = shared.choose("grad", ["none", "weights", *(["inputs"] * through)], chance)
    draft.wide = draft.grad == "none" and shared.choose("values", ("plain", "wide"), 0.45) == "wide"
    traits: list[set[str]] = []
    for index, (call, op, choices) in enumerate(zip(case.calls, ops, own, strict=True)):
        found = _render_call(draft, op, call.shape, choices, first=index == 0)
        if "source" in choices.taken:  # a real result may keep strides that the oracle's does not
            found |= _STRIDE_TRAITS & set().union(*traits)
        if index and (call.op, call.shape) == (case.calls[index - 1].op, case.calls[index - 1].shape):
            found.add("repeated")
        if "strided" in found:
            draft.refusals.append(_LAYOUT_REFUSAL)
        traits.append(found | {f"ndim={len(call.shape)}"})
    return observe(draft, late), traits


def _render_call(draft: Draft, op: Collective, shape: Shape, choices: Choices, first: bool) -> set[str]:
    outside = first and op.traced and draft.grad != "inputs" and choices.flag("before_graph", 0.06)
    draft.lines = draft.outside if outside else draft.body
    site = Site(draft, op, shape, choices, outside)
    op.describe(site)
    draft.lines = draft.body
    traits = site._traits | site._operands.traits
    traits |= {"lone_member"} if site.size == 1 else set()
    draft.last_result = None
    for index, result in enumerate(site._results):
        _consume(draft, choices, result, lead=index == 0, outside=outside, in_place=op.family == "dist")
    return traits


def _consume(draft: Draft, choices: Choices, result: Variable, *, lead: bool, outside: bool, in_place: bool) -> None:
    """Decide what the program does with one result of a collective."""
    name, ranks = result.name, result.ranks
    tensors = draft.tensors(name, ranks)
    for tensor in tensors:
        draft.bound_gradient(tensor)
    inexact = any(shares_storage(tensor, draft.inexact) for tensor in tensors)
    if outside:
        if in_place:
            draft.emit(f"funcol.wait_tensor({name})", ranks)
        name = draft.compute("arrived", f"{name}.clone()", ranks)
        draft.inexact += draft.tensors(name, ranks) if inexact else []
    if inexact or any((rank, name) in draft.unspecified for rank in ranks):
        draft.last_input = None
    elif lead:
        name = steps.apply_step(draft, choices, "after", name, ranks)
        draft.last_result = Variable(name, ranks)
        shapes = {tuple(tensor.shape) for tensor in tensors}
        views = steps.views_for(shapes.pop()) if len(shapes) == 1 else ["none"]
        name = steps.apply_view(draft, name, choices.choose("result_view", views, 0.12), ranks)
        if draft.grad != "inputs" and not in_place and not outside:
            use = choices.choose("result", ["used", "unused", *(["odd_unused"] * (len(ranks) > 1))], 0.08)
            if use != "used":
                ranks = () if use == "unused" else tuple(rank for rank in ranks if rank != draft.odd_rank)
                name = draft.compute("kept", name, ranks) if ranks else name
    if ranks:
        draft.returned.append(Variable(name, ranks))
