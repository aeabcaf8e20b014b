"""The results as the report's script filters them."""

import base64
import gzip
import json
from collections.abc import Sequence

import pandas as pd

from harness._modes import MODES, VERDICTS
from harness._report.cells import CELL_KINDS, ELSEWHERE
from harness._report.wording import printable
from harness._store.records import STATES, Finding

MOST_LISTED = 220_000  # cases in the page; results.csv has them all, and the heat map counts them all
_ALL_DTENSORS = "dtensor.*"
_COUNTED = ["family", "op", "ops", "mode", "size", "verdict", "kind", "finding", "fired"]
_LISTED = ["prefix", "dtype", "shapes", "options", "message"]


def filter_choices(frame: pd.DataFrame, findings: Sequence[Finding]) -> list[tuple[str, str, list[str]]]:
    """Each filter's key in the address, its label and its values."""

    def seen(column: str, attribute: str) -> set[str]:
        return {str(each) for each in (*frame[column].unique(), *(getattr(f, attribute) for f in findings))}

    families, modes = seen("family", "family"), {*frame["mode"], *(mode for f in findings for mode in f.modes)}
    called = {op for ops in frame["ops"].unique() for op in ops.split()}
    ops = sorted(seen("op", "op") | called | ({_ALL_DTENSORS} if "dtensor" in families else set()))
    passes = {name for names in frame["fired"].unique() for name in names.split()}
    passes |= {name for finding in findings for name in _passes(finding)}
    return [
        ("state", "State", list(STATES)),
        ("verdict", "Verdict", list(VERDICTS)),
        ("family", "Family", sorted(families)),
        ("op", "Operation", ops),
        ("mode", "Mode", sorted(modes, key=MODES.index)),
        ("pass", "Pass", sorted(passes)),
        ("size", "World size", sorted(seen("world_size", "world_size"), key=int)),
    ]


def packed(frame: pd.DataFrame, findings: Sequence[Finding]) -> str:
    """Worst first, by column, as indices into each column's distinct values, gzipped. `frame` is classified.

    The cases that are not listed come last, as one weighted row for all that the filters cannot tell apart.
    """
    order = frame["verdict"].map({verdict: at for at, verdict in enumerate(VERDICTS)})
    rows = frame.assign(
        order=order + len(VERDICTS) * (frame["kind"] != "new"),
        size=frame["world_size"],
        finding=frame["finding"].fillna(""),
        prefix=[case.rpartition("-")[0] for case in frame["case"]],
        message=frame["message"].astype(str).str.slice(0, 200),
        weight=1,
    ).sort_values("order", kind="stable")
    listed, rest = rows[:MOST_LISTED], rows[MOST_LISTED:].groupby(_COUNTED, as_index=False)[["weight"]].sum()
    rows = pd.concat([listed, rest.assign(**dict.fromkeys(_LISTED, ""))]) if len(rest) else listed
    columns = {}
    for name in (*_COUNTED, *_LISTED):
        codes, values = pd.factorize(rows[name])
        columns[name] = {"codes": codes.tolist(), "values": [printable(str(value)) for value in values]}
    data = {
        "columns": columns,
        "digests": [case.rpartition("-")[2] for case in listed["case"]],
        "weights": rest["weight"].tolist(),
        "findings": [_facts(finding) for finding in findings],
        "kinds": (*CELL_KINDS, ELSEWHERE),
        "modes": MODES,
    }
    return base64.b64encode(gzip.compress(json.dumps(data, separators=(",", ":")).encode(), 6, mtime=0)).decode()


def _passes(finding: Finding) -> list[str]:
    return finding.where if finding.family == "dataflow" else []


def _facts(finding: Finding) -> dict[str, object]:
    """What the filters hold against it, besides its cases."""
    words = [finding.id, finding.title, finding.op, finding.verdict, finding.message, *finding.where, *finding.triggers]
    return {
        "id": finding.id,
        "title": printable(finding.title),
        "text": printable(" ".join(words)),
        "state": [finding.state],
        "verdict": [finding.verdict],
        "family": [finding.family],
        "op": [finding.op],
        "mode": finding.modes,
        "pass": _passes(finding),
        "size": [str(finding.world_size)],
    }
