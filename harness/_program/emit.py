"""Prints a program as the Python that the workers and the repro run."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from harness._program import values
from harness._program.forms import Source
from harness._program.graph import Graph, Program, observed
from harness._program.layouts import place
from harness._program.nodes import (
    Alias,
    Argument,
    Constant,
    Inapplicable,
    Listed,
    Ranks,
    Statement,
    Tensor,
    assigned,
    statements,
)

GRAPH_BREAK = "torch._dynamo.graph_break()"
_READERS = {
    "tolist": "torch.tensor({0}.tolist(), dtype={0}.dtype).view({0}.shape)",
    "numpy": "torch.tensor({0}.cpu().numpy())",
}


def emit(program: Program) -> Source:
    """Raises Inapplicable if its rounds would need different source."""
    first = program.rounds[0]
    (function, observe), *others = {_functions(graph, program) for graph in program.rounds}
    if others:
        raise Inapplicable("a later round would need another program")
    setup = [line for graph in program.rounds for line in _setup(graph)]
    requires = [name for call in first.calls for name in call.requires]
    sizes = len({tuple(node.shapes for node in graph.tensors) for graph in program.rounds})
    return Source(
        text="\n".join([*_imports(requires), _function("each_round", ["rank", "device"], setup), function, observe]),
        world_size=program.world_size,
        function=function,
        dynamic=program.dynamic,
        requires=tuple(dict.fromkeys([*requires, *(reader for _, reader in first.readers if reader == "numpy")])),
        eager_ranks=program.eager_ranks,
        traceable=all(call.traced for call in first.calls),
        breaks_graph=GRAPH_BREAK in function + observe,
        partly_eager=bool(program.eager_ranks) or any(each.outside for each in first.statements),
        graphs={"static": sizes, "automatic": min(sizes, 2), "dynamic": 1}[program.dynamic],
    )


def is_imported(function: str) -> bool:
    """Whether it is a library's, and so not among the names that every program has."""
    return "." in function and function.partition(".")[0] not in ("dist", "funcol", "nn", "torch")


def _imports(requires: Sequence[str]) -> list[str]:
    """Only the interpreter under test can tell a submodule from a class."""
    names = sorted({name for name in requires if is_imported(name)})
    return [f"import pkgutil, {name.partition('.')[0]}\npkgutil.resolve_name({name!r})\n" for name in names]


def compiling_ranks(program: Program) -> set[int]:
    return {rank for each in _body(program.rounds[0], program.everyone) for rank in each.ranks} - {*program.eager_ranks}


def by_rank(items: Sequence[object]) -> str:
    sources = [values.literal(item) for item in items]
    return sources[0] if len(set(sources)) == 1 else f"[{', '.join(sources)}][rank]"


def _arguments(graph: Graph) -> list[str]:
    return [node.name for node in graph.nodes if isinstance(node, Argument)]


def _setup(graph: Graph) -> Iterator[str]:
    for node in graph.nodes:
        if isinstance(node, Tensor):
            strides, offsets = zip(*map(place, node.shapes, node.layouts), strict=True)
            parts = [by_rank(values.numbers(node)), f"torch.{node.dtype}", "device", by_rank(node.shapes)]
            parts += [by_rank(strides)] if any(stride is not None for stride in strides) else []
            parts += [by_rank(offsets)] if any(offsets) else []
            yield f"{node.name} = tensor({', '.join(parts)})" + ".detach().requires_grad_()" * node.leaf
        elif isinstance(node, Listed):
            only = "" if node.only is None else f" if rank == {node.only} else None"
            yield f"{node.name} = [{', '.join(node.items)}]{only}"
        elif isinstance(node, Alias):
            yield f"{node.name} = {node.other} if rank == {node.rank} else {node.name}"
        elif isinstance(node, Constant):
            yield f"{node.name} = {node.source}"
    yield f"yield [{', '.join(_arguments(graph))}]"


def _body(graph: Graph, everyone: Ranks) -> list[Statement]:
    predicted = [f"traced = {n}.shape, {n}.dtype, {n}.stride()" for n, reader in graph.readers if reader == "metadata"]
    by_node = [[each for each in statements(node) if not each.outside] for node in graph.nodes]
    for number, (start, end) in reversed(list(enumerate(graph.checkpointed, 1))):
        lines = [each.source for own in by_node[start:end] for each in own]
        made = f"[{', '.join(dict.fromkeys(name for line in lines for name in assigned(line)))}]"
        lines = [f"def block{number}():", *_indent([*lines, f"return {made}"])]
        lines.append(f"{made} = checkpoint(block{number}, use_reentrant=False)")
        by_node[start:end] = [[Statement(line, everyone) for line in lines]]
    return [each for own in by_node for each in own] + [Statement(each, everyone) for each in predicted]


def _functions(graph: Graph, program: Program) -> tuple[str, str]:
    """`program`, which gets compiled, and `observe`, which calls it."""
    everyone, arguments = program.everyone, _arguments(graph)
    body, outside = _body(graph, everyone), [each for each in graph.statements if each.outside]
    returned = [variable.name for variable in graph.returned]
    returned = list(dict.fromkeys(returned + ["traced" for _, reader in graph.readers if reader == "metadata"]))
    words = {*returned, *(word for each in body for word in re.findall(r"\w+", each.source))}
    made_outside = [name for each in outside for name in assigned(each.source)]
    parameters = [name for name in dict.fromkeys([*arguments, *made_outside]) if name in words]

    inside = ["rank = dist.get_rank()"] * ("rank" in words or any(each.ranks != everyone for each in body))
    inside += _guarded(body, everyone, parameters) + [f"return [{', '.join(returned)}]"] * bool(returned)
    lines = _guarded(outside, everyone, arguments)
    lines.append(f"[{', '.join(returned)}] = " * bool(returned) + f"program({', '.join(parameters)})")
    # Even if no result has a gradient, each leaf's is read.
    if (leaves := [node.name for node in graph.tensors if node.leaf]) or graph.seeds:
        pairs = ", ".join(f"({result.name}, {seed})" for result, seed in graph.seeds)
        backward = f"backward([{pairs}], [{', '.join(leaves)}])"
        lines += ["with autograd_as_configured():", *_indent([backward])] if program.compiles_backward else [backward]
    lines.append(f"return {{{', '.join(_readings(graph))}}}")
    if any(call.in_flight for call in graph.calls):
        lines = ["with funcol.allow_inflight_collective_as_graph_input_ctx():", *_indent(lines)]
    if program.late_rank is not None:
        held_back = ", ".join(["device", *(node.name for node in graph.tensors)])
        lines.insert(0, f"if rank == {program.late_rank}: arrive_late({held_back})")
    observe = _function("observe", ["program", "rank", "device", *arguments], lines)
    return _function("program", parameters, inside), observe


def _readings(graph: Graph) -> Iterator[str]:
    lists, readers = {node.name for node in graph.nodes if isinstance(node, Listed)}, dict(graph.readers)
    for name, role in observed(graph).items():
        if name in lists:
            yield f'**leaves("{name}", {name})'
        elif role == "metadata":
            yield '"{}": misprediction(traced, {})'.format(name, name.removesuffix("'s metadata"))
        else:
            yield f'"{name}": ' + _READERS.get(readers.get(name, "tensor"), "{}").format(name)


def _guarded(body: Sequence[Statement], everyone: Ranks, defined: Sequence[str]) -> list[str]:
    """Put statements that only some ranks run under an `if`. What they assign is None elsewhere."""
    source, known = [], set(defined)
    for ranks, run in groupby(body, key=lambda each: each.ranks):
        lines = [each.source for each in run]
        names = [n for n in dict.fromkeys(n for line in lines for n in assigned(line)) if n not in known]
        known.update(names)
        if ranks == everyone:
            source += lines
        else:
            source += [f"{' = '.join(names)} = None"] if names else []
            source += [f"if rank in {ranks}:", *_indent(lines)]
    return source


def _function(name: str, parameters: Sequence[str], body: Sequence[str]) -> str:
    return "\n".join([f"def {name}({', '.join(parameters)}):", *_indent(body), ""])


def _indent(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]
