"""Prints docs/findings.md from the shipped known.toml."""

from collections.abc import Sequence

from harness._catalog import shipped_cases
from harness._triage.known import Entry, load_known

_HEAD = """# Faults found in PyTorch

`make docs` generates this page from `cases/known.toml`. Releases are those that the entry excuses, within 2.8
to 2.16. "None found" means that a search of PyTorch's and torch-xla's issues showed no report; there may be one.
A link may cover only some of an entry's operations.

| fault | where | releases | cause | remedy | public report |
|---|---|---|---|---|---|
"""


def findings_doc(entries: Sequence[Entry]) -> str:
    return _HEAD + "".join(f"| {' | '.join(_cells(entry))} |\n" for entry in entries)


def _cells(entry: Entry) -> list[str]:
    return [
        f"{entry.title} ({', '.join(entry.verdicts)})",
        f"{', '.join(entry.backends) or 'any backend'}; {', '.join(entry.modes)}",
        f"`{entry.torch}`" if entry.torch else "all",
        entry.cause,
        " ".join(filter(None, [entry.fix and f"Fix `{entry.fix}`.", entry.workaround])),
        f"[{entry.link.rpartition('/')[2]}]({entry.link})" if entry.link else "none found",
    ]


if __name__ == "__main__":
    print(findings_doc(load_known(shipped_cases() / "known.toml")), end="")
