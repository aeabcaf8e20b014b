"""Text shared by the terminal and every report, and the escaping that keeps error messages inert."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from harness._store.records import Finding, Run

BASES = {
    "documented": "It breaks what the documentation promises.",
    "modes-disagree": "Nothing is promised here, but eager and compiled code disagree.",
    "unspecified": "The documentation does not promise otherwise, so upstream may not call it a fault.",
}
HEADINGS = {"new": "New", "old": "Backlog", "known": "Known", "fixed": "Fixed"}
UNTRIAGED = "a failing case was not triaged; replay it by its id"
_MARKUP = re.compile(r"[\\`*\[\]|#~$!]|(?<=:)/|_(?![^\W_])")  # an underscore before a letter ends no emphasis
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Gloo's messages hold bytes that XML forbids and terminals obey."""
    return _UNPRINTABLE.sub("\ufffd", text)


def markdown(text: object) -> str:
    """One line in which nothing is markup, a link or a mention."""
    line = " ".join(printable(str(text)).split())
    return _MARKUP.sub(r"\\\g<0>", line).replace("&", "&amp;").replace("<", "&lt;").replace("@", "&#64;")


def web_link(address: str) -> str:
    return f"<{address}>" if re.fullmatch(r"https?://[!-;=?-~]+", address) else markdown(address)


def fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{printable(text).rstrip()}\n{fence}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def run_label(run: Run) -> str:
    environment = run.environment
    place = environment.get("label") or f"{environment.get('backend')} on {environment.get('device')}"
    return f"torch {environment.get('torch')}, {place}" + (", with fixes" if run.settings.get("fix") else "")


def conditions(run: Run) -> list[str]:
    """What the user put in force, and so what any finding may depend on."""
    settings = run.settings
    return [
        *([f"The preload {PurePath(settings['preload']).name} was in force."] if settings.get("preload") else []),
        *(f"The option {setting} was in force." for setting in settings.get("config") or ()),
        *(["The reference fixes were applied."] if settings.get("fix") else []),
    ]


def verdict_sentence(run: Run, findings: Sequence[Finding]) -> str:
    new = [finding for finding in findings if finding.state == "new"]
    silent = sum(finding.verdict == "wrong" for finding in new)
    head = (
        plural(len(new), "new finding") + (f", {silent} of them silently wrong," if silent else "")
        if new
        else "A failure with no finding yet"
        if UNTRIAGED in run.problems
        else "No new findings"
    )
    others = [
        f"{count} {state}" for state in ("old", "known", "fixed") if (count := sum(f.state == state for f in findings))
    ]
    sentence = f"{head} on {run_label(run)}" + (f" ({', '.join(others)})" if others else "")
    if (baseline := run.settings.get("baseline")) == "none":
        sentence += ", going by known.toml alone, which masks the wrong values that it matches"
    elif baseline:
        sentence += f", held to {baseline}"
    if run.status != "complete":
        return f"{sentence}, but the run {'failed' if run.status == 'failed' else 'did not finish'}."
    if run.untested:
        return f"{sentence}, but nothing was judged of {first_few(run.untested, 6)}."
    if unknown := run.counts.get("unknown"):
        return f"{sentence}, but {plural(unknown, 'result')} could not be judged."
    return f"{sentence}, but not all that was asked could run." if run.problems else f"{sentence}."
