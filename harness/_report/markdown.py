"""summary.md, and an issue draft for each finding. Nothing is ever filed automatically."""

from collections.abc import Iterable, Sequence

from harness._report.coverage import Coverage
from harness._report.wording import (
    BASES,
    HEADINGS,
    conditions,
    fenced,
    markdown,
    plural,
    run_label,
    verdict_sentence,
    web_link,
)
from harness._store.reader import StoredRun
from harness._store.records import Finding


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *([markdown(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def summary(stored: StoredRun, findings: Sequence[Finding], coverage: Coverage) -> str:
    run = stored.run
    counts = ", ".join(f"{count} {verdict}" for verdict, count in run.counts.items() if count) or "No results"
    parts = [
        f"## {markdown(verdict_sentence(run, findings))}",
        f"{counts}. Seed {run.seed}, {run.seconds:.0f} s.",
        f"{coverage.blinded_share:.0%} of the cases hit a known or old fault, so they tested nothing else.",
        *(f"> {markdown(text)}" for text in (*stored.warnings, *run.problems, *run.notices[:10])),
    ]
    for state, heading in HEADINGS.items():
        if rows := [(f.verdict, f.title, ", ".join(f.modes), f.basis, f.id) for f in findings if f.state == state]:
            parts += [f"### {heading}", table(["verdict", "finding", "modes", "basis", "id"], rows)]
    if not coverage.passes.empty:
        parts += ["### Passes", table(list(coverage.passes.columns), coverage.passes.to_numpy().tolist())]
    if run.unmatched:
        parts.append(f"Entries of known.toml that matched nothing: {markdown(', '.join(run.unmatched))}")
    return "\n\n".join(parts) + "\n"


def issue_draft(stored: StoredRun, finding: Finding) -> str:
    run, repro, environment = stored.run, stored.folder / finding.repro, stored.folder / "collect_env.txt"
    shrunk = "minimised and de-duplicated" if finding.minimal else "de-duplicated, but not minimised"
    label, finder = "[fuzzer] ", "the `conform` fuzzer"
    if finding.whose:  # a person wrote the program
        label, finder, shrunk = "", "`conform check`", "not minimised"
    triggers = [*finding.triggers, *conditions(run)]
    parts = [
        "<!-- A draft for a person to check and file. Run the repro, and search for an existing report first. -->",
        "### Title",
        fenced(label + " ".join(finding.title.split())),
        "### Describe the bug",
        f"Found by {finder} on {markdown(run_label(run))}; {shrunk}.",
        *([markdown(finding.whose)] if finding.whose else []),
        f"It takes {plural(finding.world_size, 'rank')}.",
        fenced(finding.message),
        *(["\n".join(f"- {markdown(line)}" for line in triggers)] if triggers else []),
        *([markdown(finding.control)] if finding.control else []),
        *([f"It shows in about {100 * finding.hit_rate:.2g}% of tries."] if finding.hit_rate < 1 else []),
        *([f"Documented behaviour: {web_link(finding.doc)}"] if finding.doc else []),
        *([BASES[finding.basis]] if finding.basis in BASES else []),
        *([f"Already reported: {web_link(finding.link)}"] if finding.link else []),
        fenced(repro.read_text(encoding="utf-8") if repro.exists() else finding.program, "python"),
    ]
    for switch in finding.switches:
        parts += [
            f"### With {markdown(switch.name)} on and off",
            table(["", "verdict"], [("on", finding.verdict), ("off", switch.verdict_off)]),
            "To switch it off, "
            + ("end the repro's settings with:" if switch.off else "take its line out of the repro."),
            *([fenced(switch.off, "python")] if switch.off else []),
        ]
        if switch.after:
            parts += ["The graph before it:", fenced(switch.before), "And after:", fenced(switch.after)]
    if finding.ladder:
        rows = [(r.mode, r.dynamic, r.verdict + (" (this fault)" if r.same_fault else "")) for r in finding.ladder]
        parts += ["### Ablation", table(["mode", "shapes", "verdict"], rows)]
    if finding.detail:
        parts += ["### Error logs", fenced(finding.detail)]
    parts += [
        "### First bad version",
        "Not yet known. This finds it:",
        fenced(f"conform bisect RUN {finding.id} --good OLDER --bad {run.environment['torch'].partition('+')[0]}"),
        "### Versions",
        fenced(
            (environment.read_text(encoding="utf-8") if environment.exists() else "")
            or "Paste the output of: python -m torch.utils.collect_env"
        ),
    ]
    return "\n\n".join(parts) + "\n"
