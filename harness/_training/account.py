"""Says in words what the measures show."""

from collections.abc import Sequence

from harness._training.measures import Measured, Measures

_KINDS = ("loss", "gradient", "weight")


def share(each: Measured) -> float:
    """Of its allowance, that its error takes up."""
    return each["error"] / each["allowance"] if each["allowance"] else float("inf") if each["error"] else 0.0


def departures(measures: Measures) -> list[Measured]:
    """Those of the first step that has any. Gradients come as the backward pass makes them, the last layer's first."""
    off = [each for each in reversed(measures["values"]) if not share(each) <= 1]
    first = min((each["step"] for each in off), default=0)
    return sorted((each for each in off if each["step"] == first), key=lambda each: _KINDS.index(each["kind"]))


def drowned(measures: Measures) -> list[str]:
    """The parameters whose gradient could be missing in every step, and still be within its allowance."""
    least: dict[str, float] = {}
    for each in (each for each in measures["values"] if each["kind"] == "gradient" and each["allowance"]):
        least[each["name"]] = min(least.get(each["name"], each["allowance"]), each["allowance"])
    return [name for name, allowance in least.items() if allowance >= 1]


def says_nothing(measures: Measures) -> bool:
    """No gradient is both there and clear of rounding."""
    return not any(each["kind"] == "gradient" and 0 < each["allowance"] < 1 for each in measures["values"])


def quantity(each: Measured) -> str:
    name = each["name"] or "the model"
    return {
        "loss": "the loss",
        "gradient": f"the gradient of {name}",
        "weight": name,
        "output": f"the output of {name}",
        "output gradient": f"the gradient of the output of {name}",
    }[each["kind"]]


def figures(each: Measured) -> str:
    return f"error {each['error']:.2g}, allowed {each['allowance']:.2g}"


def sentence(each: Measured) -> str:
    return f"{quantity(each)} is {each['shape'] or 'off'} ({figures(each)})"


def headline(measures: Measures) -> str:
    if not (off := departures(measures)):
        lost = drowned(measures)
        closest, steps = max(measures["values"], key=share), measures["values"][-1]["step"]
        return (
            f"{steps} step{'s' * (steps > 1)} in {measures['precision']}; closest to its limit is "
            f"{quantity(closest)} in step {closest['step']} ({figures(closest)})"
        ) + (
            f"; rounding drowns the gradients of {', '.join(lost[:3])}{' and others' * (len(lost) > 3)}" if lost else ""
        )
    when = f"step {off[0]['step']}" if off[0]["step"] else "after `parallelize`"
    count = len({each["name"] for each in off if each["kind"] != "loss"})
    more = f"; {count} parameters are off" * (count > 1)
    return f"{when}, in {measures['precision']}: {sentence(off[0])}{more}"


def ranked(measures: Measures) -> Sequence[Measured]:
    """The likeliest cause first. A wrong output spoils every gradient, so it goes before them."""
    off, module = departures(measures), measures["module"]
    if not module or not off or off[0]["kind"] == "weight":
        return off
    at = 0 if module["kind"] == "output" else 1
    return [*off[:at], module, *off[at:]]
