"""Lays a drafted program out as Python source."""

from collections.abc import Sequence
from itertools import groupby

from harness._render.draft import Line, Ranks
from harness._render.observation import Observation, assigned_names, returned_names


def program_text(observations: Sequence[Observation]) -> str:
    """One observation for each call of the program. They differ only in their arguments."""
    first = observations[0]
    draft = first.draft
    setup = [line for each in observations for line in (*each.draft.setup, f"yield [{', '.join(draft.arguments)}]")]
    observe = [*_guarded(draft.outside, draft.everyone, defined=draft.arguments), *first.lines]
    if "in_flight" in draft.traits:
        observe = ["with funcol.allow_inflight_collective_as_graph_input_ctx():", *_indent(observe)]
    return "\n".join(
        [
            _function("each_call", ["rank", "device"], setup),
            compiled_function(first),
            _function(
                "observe",
                ["program", "rank", "device", *draft.arguments],
                [*filter(None, [first.late]), *observe],
            ),
        ]
    )


def compiled_function(observation: Observation) -> str:
    draft = observation.draft
    body = _guarded(draft.body, draft.everyone, defined=observation.parameters)
    if "rank" in observation.body_names or any(line.ranks != draft.everyone for line in draft.body):
        body.insert(0, "rank = dist.get_rank()")
    returned = returned_names(draft)
    body += [f"return [{', '.join(returned)}]"] if returned else []
    return _function("program", observation.parameters, body)


def _guarded(lines: Sequence[Line], everyone: Ranks, defined: Sequence[str]) -> list[str]:
    """Put lines that only some ranks run under an `if`. What they assign is None elsewhere."""
    source, known = [], set(defined)
    for ranks, run in groupby(lines, key=lambda line: line.ranks):
        statements = [line.source for line in run]
        names = [n for n in dict.fromkeys(n for s in statements for n in assigned_names(s)) if n not in known]
        known.update(names)
        if ranks == everyone:
            source += statements
        else:
            source += [f"{' = '.join(names)} = None"] if names else []
            source += [f"if rank in {ranks}:", *_indent(statements)]
    return source


def _function(name: str, parameters: Sequence[str], body: Sequence[str]) -> str:
    return "\n".join([f"def {name}({', '.join(parameters)}):", *_indent(body), ""])


def _indent(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]
