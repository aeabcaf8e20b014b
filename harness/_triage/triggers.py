"""Says in words what a failing case needs, and what is wrong with its outcome."""

from collections.abc import Sequence

from harness._judge.compare import Mismatch
from harness._modes import EAGER
from harness._passes import OFF
from harness._trials.failure import Failure

# Each follows "with". In a form, {} is the option's value.
_PHRASES = {
    "scalar": "a 0-d tensor",
    "empty": "an empty tensor",
    "no_elements": "an empty tensor",
    "large": "a large tensor",
    "long": "a dimension longer than 2",
    "unit_dim": "a dimension of length 1",
    "multi_dim": "several dimensions",
    "one_rank": "a single rank",
    "many_ranks": "more than 2 ranks",
    "lone_member": "a group of one rank",
    "several_calls": "several calls",
    "graphs_differ": "graphs that differ by rank",
    "training": "a backward pass",
    "backward": "a backward pass",
    "chained": "an operand from an earlier call",
    "2d": "a 2-D mesh",
    "out": "an out= tensor",
    "values=wide": "values from the dtype's whole range",
    "reuse=values": "a second run on other values",
    "reuse=sizes": "a second run on other sizes",
    "grad=weights": "a backward pass to weights after the call",
    "grad=inputs": "a backward pass through the call",
    "read=metadata": "the result's traced shape, dtype and strides compared",
    "late=yes": "one rank late",
    "odd_eager=yes": "one rank left in eager",
    "async=yes": "async_op=True",
    "check_return=yes": "the return value checked",
    "explicit_group=yes": "the world passed as group=",
    "group_rank=yes": "the peer named by its rank in the group",
    "before_graph=yes": "the call started before the compiled function",
    "wait=yes": "an explicit wait_tensor",
    "wait=together": "one wait_tensors for all results",
    "second_dtype=wider": "tensors of unlike dtypes",
    "group=last": "a group without the first rank",
    "group=first": "a group without the last rank",
    "group=even": "a group of the even ranks",
    "group=twin": "a second group of all ranks",
    "group=split": "the world split into groups",
    "source=previous": "an earlier call's result as input",
    "source=same": "one input for two calls",
    "source=odd_previous": "an earlier call's result as input on one rank",
    "source=odd_same": "one input for two calls on one rank",
    "source=odd_alias": "one tensor passed twice on one rank",
    "result=unused": "the result unused",
    "result=odd_unused": "the result unused on one rank",
    "invalid=dtype": "an output of another dtype",
    "invalid=longer": "an output that is too long",
    "invalid=extra_dim": "an output that has a dimension too many",
    "placed=shard": "a sharded operand",
    "placed=twice": "a dimension sharded twice",
    "form=stack": "the stacked form",
    "root=positive": "a root other than the first rank",
}
_FORMS = {
    "dtype": "{} tensors",
    "dynamic": "{} shapes",
    "compiled_for": "a first run on the shapes {}",
    "name": "the spelling {}",
    "reduce": "the {} reduction",
    "dim": "a {} dim",
    "group_as": "the group given as {}",
    "layout": "{} inputs",
    "odd_layout": "{} inputs on one rank",
    "out_layout": "{} outputs",
    "grad_layout": "{} incoming gradients",
    "view_layout": "{} views as inputs",
    "result_view": "{} views of the result",
    "read": "the result read by {}()",
    "before": "{} before the call",
    "after": "{} after the call",
    "step": "the step {}",
    "pass": "the pass {}",
    "placed": "{} shards",
}
_ROLES = {
    "input": "an input that must stay unchanged",
    "storage": "the memory around a view",
    "gradient": "a gradient",
    "metadata": "what the tracer predicted of a result",
    "return": "the return value",
}


def phrase(trait: str) -> str:
    """The options that case files add go by their own names."""
    name, _, value = trait.partition("=")
    if trait in _PHRASES or not value:
        return _PHRASES.get(trait, trait)
    if name == "placed" and value.startswith("partial_"):
        return f"a Partial({value.removeprefix('partial_')}) operand"
    return _FORMS[name].format(value) if name in _FORMS else f"{name} {'off' if value == OFF else f'set to {value}'}"


def triggers(traits: Sequence[str], failure: Failure) -> list[str]:
    subject, source = failure.subject, failure.subject.source
    lines = [f"With {phrase(trait)}." for trait in traits if trait != "odd_eager=yes"]
    if source.eager_ranks and failure.mode != EAGER:
        compiled = [rank for rank in range(subject.world_size) if rank not in source.eager_ranks]
        lines.insert(0, f"{_ranks(source.eager_ranks).capitalize()} ran eager and {_ranks(compiled)} compiled.")
    lines += [f"Even with {subject.patch}."] * bool(subject.patch)
    return [*dict.fromkeys(lines), *map(_difference, failure.judgement.mismatches[:1])]


def _ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}" if ranks else "no rank"


def _difference(mismatch: Mismatch) -> str:
    what = f"{_ROLES.get(mismatch.role, 'a result')}, {mismatch.name}"
    if mismatch.aspect == "values":
        return f"The values differ in {what}. Its shape and dtype are right."
    if mismatch.aspect:
        return f"The {mismatch.aspect} differs in {what}, so its values were not compared."
    return f"The difference is in {what}."
