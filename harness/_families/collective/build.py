"""Builds a case's program: each call as its case file describes it, and around them what every operation gets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

import torch

from harness._families.collective import options, steps
from harness._families.collective.builder import Builder, Setting
from harness._families.collective.case import Call, Case
from harness._families.collective.operation import Operation
from harness._families.collective.options import Choices, Picker
from harness._families.collective.site import Site
from harness._families.collective.writer import Recorder, Writer
from harness._families.stored import MOST_ELEMENTS
from harness._program.emit import compiling_ranks
from harness._program.graph import Graph, Program, Reader, Variable
from harness._program.layouts import layouts_for
from harness._program.nodes import Collective, Inapplicable, Layout, Shape, Tensor
from harness._program.state import Exchange
from harness._program.values import kind

Catalog = Mapping[str, Operation]


@dataclass(frozen=True)
class Built:
    case: Case  # without the options that had no effect
    program: Program
    choices: Mapping[int | None, Choices]  # by call; None has the case's own


def meaning(catalog: Catalog, call: Collective, exchange: Exchange) -> None:
    """What a call computes is what its case file says, given the same answers as when it was built."""
    catalog[call.op].describe(Site(Recorder(None, call.answers).as_writer(), exchange, call.shape))


def build(case: Case, catalog: Catalog, picker: Callable[[int | None], Picker] | None = None) -> Built:
    """Raises Inapplicable. With `picker`, options are drawn and not read; it gets a call's index, or None."""
    ops = [catalog[call.op] for call in case.calls]
    if any(case.world_size < op.min_size for op in ops) or max(map(prod, case.shapes)) > MOST_ELEMENTS:
        raise Inapplicable("too few ranks, or too many elements")
    shared = Choices(case.options, picker(None) if picker else None)
    own = [Choices(call.options, picker(at) if picker else None) for at, call in enumerate(case.calls)]
    dynamic = shared.take(options.DYNAMIC)
    reuse = shared.take(options.REUSE.where(sizes=any(size > 1 for shape in case.shapes for size in shape)))
    late = case.world_size > 1 and shared.flag(options.LATE)
    values = kind(getattr(torch, case.dtype))
    possible = options.GRAD.where(inputs=all(op.differentiable for op in ops))
    grad = shared.take(possible) if values == "float" else "none"
    wide = grad == "none" and shared.take(options.VALUES) == "wide"
    everyone, reused = tuple(range(case.world_size)), reuse != "once" or late
    setting = Setting(everyone, case.dtype, len(ops), case.seed, 0, grad, wide, reused, shared)

    rounds = [_graph(setting, ops, case.shapes, own)]
    # A late rank shows only in a second round, when no rank is compiling any more.
    count = 3 if reuse != "once" else 2 if late else 1
    more = {at: [_grow(shape, at if reuse == "sizes" else 0) for shape in case.shapes] for at in range(1, count)}
    if earlier := str(case.options.get(options.COMPILED_FOR.name, "")):
        shared.take(options.COMPILED_FOR.among(["", earlier]))
        more[count] = parse_shapes(earlier)
    for at, shapes in more.items() if not any(call.must_reject for call in rounds[0].calls) else ():
        if len(shapes) != len(ops):
            raise Inapplicable("the earlier round was of another program")
        later = _graph(replace(setting, round=at), ops, shapes, [Choices(choices.taken) for choices in own])
        rounds.insert(0 if at == count else at, later)

    program = Program(case.world_size, tuple(rounds), dynamic, setting.odd_rank if late else None)
    if len(compiling_ranks(program)) > 1 and shared.flag(options.ODD_EAGER):
        program = replace(program, eager_ranks=(setting.odd_rank,))
    calls = tuple(Call(c.op, c.shape, dict(sorted(o.taken.items()))) for c, o in zip(case.calls, own, strict=True))
    case = replace(case, calls=calls, options=dict(sorted(shared.taken.items())))
    return Built(case, program, {**dict(enumerate(own)), None: shared})


def format_shapes(shapes: Sequence[Shape]) -> str:
    return ",".join("x".join(map(str, shape)) or "-" for shape in shapes)


def parse_shapes(text: str) -> list[Shape]:
    return [() if shape == "-" else tuple(map(int, shape.split("x"))) for shape in text.split(",")]


def _grow(shape: Shape, by: int) -> Shape:
    """Sizes 0 and 1 stay, since Dynamo compiles for them separately."""
    return tuple(size + by if size > 1 else size for size in shape)


def _graph(setting: Setting, ops: Sequence[Operation], shapes: Sequence[Shape], own: Sequence[Choices]) -> Graph:
    builder = Builder(setting)
    for at, (op, shape, choices) in enumerate(zip(ops, shapes, own, strict=True)):
        may_start_early = at == 0 and op.traced and op.takes_async_op and setting.grad != "inputs"
        outside = may_start_early and choices.flag(options.BEFORE_GRAPH)
        builder.outside = outside
        recorder = Recorder(writer := Writer(builder, op, shape, choices))
        op.describe(Site(recorder.as_writer(), writer.exchange, shape))
        place, builder.outside, builder.last_result = len(builder.nodes), False, None
        for index, name in enumerate(writer.results):
            _consume(builder, choices, writer, name, lead=index == 0, outside=outside, in_place=op.module == "dist")
        taken, operands = tuple(sorted(choices.taken.items())), tuple(writer.exchange.operands)
        node = replace(writer.node, operands=operands, options=taken, answers=tuple(recorder.answers))
        builder.nodes.insert(place, node)  # only now, since what uses its result has options of this call too
    weighted = _apply_weights(builder) if setting.grad == "weights" else []
    results = [variable for variable in builder.returned if variable.role == "result"]
    readers = _readers(builder, results)
    outputs = {"none": [], "weights": weighted, "inputs": results}[setting.grad]
    seeds = tuple((output, _seed(builder, output)) for output in outputs)
    return Graph(tuple(builder.nodes), tuple(builder.returned), readers, seeds)


def _consume(
    builder: Builder, choices: Choices, writer: Writer, name: str, *, lead: bool, outside: bool, in_place: bool
) -> None:
    """Decide what the program does with one result of a call."""
    ranks, setting = writer.node.ranks, builder.setting
    if outside:
        builder.add(*[builder.statement(f"funcol.wait_tensor({name})", ranks)] * in_place)
        name = builder.step("arrived", "copy", f"{name}.clone()", ranks)
    if not builder.state.is_exact(name, ranks):
        builder.last_input = None
    elif lead:
        after = options.AFTER.where(in_place=outside or not writer.may_be_outputs)
        shapes = {tuple(tensor.shape) for tensor in builder.state.tensors(name, ranks)}
        name = steps.apply_step(builder, choices, after, name, ranks)
        builder.last_result = Variable(name, ranks)
        name = steps.apply_view(builder, name, choices.take(steps.views(options.RESULT_VIEW, shapes)), ranks)
        if setting.grad != "inputs" and not in_place and not outside:
            use = choices.take(options.RESULT.where(odd_unused=len(ranks) > 1))
            if use == "unused":
                return
            if use == "odd_unused":
                ranks = tuple(rank for rank in ranks if rank != setting.odd_rank)
                name = builder.step("kept", "kept", name, ranks)
    builder.returned.append(Variable(name, ranks))


def _apply_weights(builder: Builder) -> list[Variable]:
    """Make it a training graph: scale each result by a weight that needs a gradient."""
    weighted = []
    for index, result in enumerate(builder.returned):
        if result.role == "result" and builder.state.is_exact(result.name, result.ranks):
            weight = _like(builder, "weight", result, "contiguous", leaf=True)
            scaled = builder.step("z", "weighted", f"{result.name} * {weight}", result.ranks, arithmetic=True)
            builder.returned[index] = Variable(scaled, result.ranks)
            weighted.append(builder.returned[index])
    return weighted


def _readers(builder: Builder, results: Sequence[Variable]) -> tuple[tuple[str, Reader], ...]:
    """One new result may be read through another path, or have its traced metadata compared with the real."""
    setting, arguments = builder.setting, {node.name for node in builder.nodes if isinstance(node, Tensor)}
    name = next((each.name for each in results if each.name not in arguments and each.ranks == setting.everyone), "")
    plain, in_numpy = setting.grad == "none", setting.dtype != "bfloat16" and kind(setting.torch_dtype) != "float8"
    reader = setting.choices.take(options.READ.where(tolist=plain, numpy=plain and in_numpy)) if name else "tensor"
    return () if reader == "tensor" else ((name, reader),)


def _seed(builder: Builder, output: Variable) -> str:
    layouts = options.GRAD_LAYOUT.among(layouts_for(_shapes(builder, output), expanded=True))
    return _like(builder, "grad", output, builder.setting.choices.take(layouts))


def _shapes(builder: Builder, variable: Variable) -> list[Shape]:
    holders = [rank if rank in variable.ranks else variable.ranks[0] for rank in builder.setting.everyone]
    return [tuple(builder.state.scopes[rank][variable.name].shape) for rank in holders]


def _like(builder: Builder, stem: str, variable: Variable, layout: Layout, *, leaf: bool = False) -> str:
    fill = [tuple(1 + (rank + at * at) % 3 for at in range(5)) for rank in builder.setting.everyone]
    return builder.tensor(stem, _shapes(builder, variable), [layout] * len(fill), fill, watched=False, leaf=leaf)
