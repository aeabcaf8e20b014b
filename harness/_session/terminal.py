"""What a run prints: the seed first, then progress, then the findings and the report's path."""

import os
import sys
import time
from typing import IO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from harness._report.wording import plural, printable, verdict_sentence
from harness._settings import Plan
from harness._store.reader import StoredRun
from harness._store.records import Finding

_PLAIN_SECONDS = 15  # between progress lines in a log
_MOST_NOTICES, _MOST_FINDINGS, _MOST_LINES = 5, 18, 12


class Terminal:
    def __init__(self, file: IO[str] | None = None) -> None:
        self._console = Console(file=file or sys.stdout, markup=False, highlight=False, soft_wrap=True, emoji=False)
        self._bar: Progress | None = None
        self._total = self._done = 0
        self._last_line = time.monotonic()

    def say(self, text: str, style: str = "") -> None:
        self._console.print(printable(text), style=style)

    def header(self, plan: Plan) -> None:
        environment = plan.environment
        self.say(f"seed {plan.seed}, torch {environment['torch']} at {plan.python}", "bold")
        sizes = ", ".join(map(str, plan.world_sizes))
        self.say(
            f"{environment['label']}; world sizes {sizes}; {', '.join(plan.modes)}" + "; with fixes" * plan.options.fix
        )
        for notice in plan.notices:
            self.say(notice, "yellow")

    def start(self, total: int) -> None:
        self._total = total
        if self._console.is_terminal and not os.environ.get("CI") and not self._bar:
            columns = (
                BarColumn(),
                MofNCompleteColumn(),
                TimeElapsedColumn(),
                TextColumn("{task.description}", markup=False),
            )
            self._bar = Progress(*columns, console=self._console, transient=True, redirect_stdout=False)
            self._bar.add_task("starting workers", total=total)
            self._bar.start()

    def advance(self, name: str) -> None:
        self._done += 1
        if self._bar:
            self._bar.update(self._bar.task_ids[0], advance=1, description=name[:60])
        elif time.monotonic() - self._last_line > _PLAIN_SECONDS:
            self._last_line = time.monotonic()
            self.say(f"[{self._done}/{self._total}] {name}")

    def stop(self) -> None:
        if self._bar:
            self._bar.stop()

    def summary(self, stored: StoredRun) -> None:
        run, findings = stored.run, stored.findings()
        self.say("")
        for note in (note for note in stored.notes() if note.kind == "examined"):
            self.say(f"{note.data:<8}{note.text}", "bold red" * (note.data == "differs"))
        notices = [note.text for note in stored.notes() if note.kind == "notice"]
        for text in notices[:_MOST_NOTICES]:
            self.say(text, "yellow")
        if len(notices) > _MOST_NOTICES:
            self.say(f"{plural(len(notices) - _MOST_NOTICES, 'more notice')} in run.json", "yellow")
        if run.unmatched:
            self.say(f"Entries of known.toml that matched nothing: {', '.join(run.unmatched)}", "yellow")
        # Silent faults come first, and the loud known ones must not push them off the screen.
        loud = [finding for finding in findings if finding.state in ("known", "old") and finding.verdict != "wrong"]
        folded = loud if len(findings) > _MOST_FINDINGS else []
        for finding in sorted(findings, key=lambda f: f.verdict != "wrong" or f.state == "fixed"):
            if finding.state == "new":
                self.say(f"NEW    {finding.verdict:<11} {finding.title}", "bold red")
                for line in filter(None, _details(finding, stored)):
                    self.say(f"       {line}")
            elif finding not in folded:
                self.say(
                    f"{finding.state:<6} {finding.verdict:<11} {finding.title}", "green" * (finding.state == "fixed")
                )
        if folded:
            self.say(f"and    {len(folded)} more that raise, hang, crash or accept an invalid call; see the report")
        counts = ", ".join(f"{count} {verdict}" for verdict, count in run.counts.items() if count)
        self.say(f"\n{verdict_sentence(run, findings)}", "bold")
        self.say(f"{counts or 'No results'} in {run.seconds:.0f} s")
        self.say(f"Report: {stored.folder / 'report.html'}")


def _details(finding: Finding, stored: StoredRun) -> list[str]:
    account, hidden = finding.account[:_MOST_LINES], len(finding.account) - _MOST_LINES
    account = [] if len(account) == 1 and account[0] in finding.message else account
    more = f"  and {hidden} more in the report" * (hidden > 0)
    return [
        finding.message,
        *(f"  {line}" for line in account),
        more,
        finding.control,
        finding.whose,
        f"repro: {stored.folder / finding.repro}",
    ]
