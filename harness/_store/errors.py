"""The errors of training steps as they are stored: the worst of each layer in each step."""

from harness._store.records import Error
from harness._training.account import quantity, share
from harness._training.measures import Measured, Measures


def by_layer(measures: Measures | None) -> list[Error]:
    worst: dict[tuple[str, int, bool], Measured] = {}
    for each in (*measures["outputs"], *measures["values"]) if measures else ():
        key = _layer(each), each["step"], each["kind"] == "output"
        if each["step"] or share(each):
            worst[key] = max(worst.get(key, each), each, key=share)
    return [
        Error(
            layer=layer,
            step=step,
            output=output,
            quantity=quantity(each),
            error=each["error"],
            allowance=each["allowance"],
        )
        for (layer, step, output), each in worst.items()
    ]


def _layer(each: Measured) -> str:
    if each["kind"] == "loss":
        return ""
    return (each["name"] if each["kind"] == "output" else each["name"].rpartition(".")[0]) or "(the model)"
