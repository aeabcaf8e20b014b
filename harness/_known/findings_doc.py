"""Prints docs/findings.md from the shipped known.toml."""

from collections.abc import Sequence
from itertools import groupby

from packaging.version import Version

from harness._known.entries import Entry, load_known
from harness._settings import shipped_cases

_HEAD = """# Faults found in PyTorch

`make docs` generates this page from `cases/known.toml`. It lists {faults} faults: {documented} break the
documentation, and in {disagree} eager and compiled code disagree. Another {unspecified} entries are
[surprises](#unspecified-behaviour) that no documentation rules out.
The bases are model-labelled, from PyTorch's docstrings and torch-xla's docs.

Releases are those on which the example case failed. Examples were run on {releases};
those for XLA on 2.9.0 only, and those for the compiler's passes, unlike members and DTensor on 2.13.0 and 2.16.0.
Those that were found on 2.11.0 were run there and on 2.13.0.
"None found" means that a search of PyTorch's and torch-xla's issues showed no report;
there may be one, and for the compiler's passes and DTensor the search was brief.
A link may cover only some of an entry's operations, and a "near" one has a related cause or symptom.
"""
_COLUMNS = "| what | where | releases | cause | remedy | public report |\n|---|---|---|---|---|---|\n"
_SECTIONS = {
    "documented": "Against the documentation",
    "modes-disagree": "Eager and compiled disagree",
    "unspecified": "Unspecified behaviour",
}
_DTENSOR = """DTensor

Those with a link to the docs break its promise to work as a tensor on one device does. Of the rest, those of compiled
modes are right in eager, and the others are deliberate limits or surprises. One seen in eager may show compiled too.
"""
_UNCONFIRMED = """
## Expected on CUDA, not confirmed

These come from torch's source, most from its NCCL process group, and from the stand-in. They have never
been seen on a GPU, and are not counted above. Each applies only if its example case runs and fails in your run, and
what it matches counts as not tested. No entry above has been seen on NCCL either.

| what | cause | remedy |
|---|---|---|
"""
_TWO_JOBS = """
## A fault that takes two jobs

Inductor's and AOTAutograd's disk caches leave a group's size and name out of their keys. `conform` turns these caches
off, so no case shows it and it has no entry. `python examples/stale_graph_cache.py size` (or `name`) does.

| what differs | what happens | seen on |
|---|---|---|
| world size: 3, then 2 | the gradient of an average by `funcol.reduce` is silently 1/3, not 1/2 | 2.16.0 |
| the order of making groups | a legacy `c10d_functional` op looks for the first job's group, and raises | 2.13.0 |

Its basis is that the modes disagree. Set `TORCHINDUCTOR_AUTOGRAD_CACHE=0` and `TORCHINDUCTOR_FX_GRAPH_CACHE=0` to avoid
it. No report was found; [188332](https://github.com/pytorch/pytorch/issues/188332) is a near one, about the rank.
"""


def findings_doc(entries: Sequence[Entry]) -> str:
    by_basis = {
        basis: [entry for entry in entries if entry.basis == basis and entry.is_confirmed] for basis in _SECTIONS
    }
    documented, disagree, unspecified = map(len, by_basis.values())
    releases = sorted({release for entry in entries for release in entry.releases}, key=Version)
    counts = {"documented": documented, "disagree": disagree, "unspecified": unspecified}
    page = _HEAD.format(faults=documented + disagree, releases=", ".join(releases), **counts)
    sections = {f"{_SECTIONS[b]}\n": [e for e in own if e.family != "dtensor"] for b, own in by_basis.items()}
    sections[_DTENSOR] = [entry for entry in entries if entry.family == "dtensor" and entry.is_confirmed]
    for heading, own in sections.items():
        silent_first = sorted(own, key=lambda entry: entry.bare_verdicts[0] != "wrong")
        page += f"\n## {heading}\n{_COLUMNS}"
        page += "".join(f"| {' | '.join(_cells(entry, releases))} |\n" for entry in silent_first)
    page += _UNCONFIRMED + "".join(
        f"| {e.title} | {e.cause} | {e.workaround} |\n" for e in entries if not e.is_confirmed
    )
    return page + _TWO_JOBS


def _cells(entry: Entry, releases: Sequence[str]) -> list[str]:
    stretches = [list(run) for seen, run in groupby(releases, entry.seen_on.__contains__) if seen]
    links = [_linked(entry.report)] * bool(entry.report) + [f"near: {_linked(link)}" for link in entry.related]
    return [
        f"{entry.title} ({', '.join(entry.bare_verdicts)}{f'; [docs]({entry.doc})' if entry.doc else ''})",
        f"{', '.join(entry.backends) or 'any backend'}; {', '.join(entry.modes)}",
        ", ".join(" to ".join(dict.fromkeys([run[0], run[-1]])) for run in stretches),
        entry.cause,
        " ".join(filter(None, [entry.fix and f"Fix `{entry.fix}`.", entry.workaround])),
        ", ".join(links) or "none found",
    ]


def _linked(link: str) -> str:
    return f"[{link.rpartition('/')[2]}]({link})"


if __name__ == "__main__":
    print(findings_doc(load_known(shipped_cases() / "known.toml")), end="")
