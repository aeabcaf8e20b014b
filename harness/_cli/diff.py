"""`conform diff`."""

import argparse
from pathlib import Path

from harness._report.index import write_diff
from harness._report.wording import printable
from harness._store.reader import StoredRun


def main(arguments: argparse.Namespace) -> int:
    old, new = StoredRun.open(arguments.old), StoredRun.open(arguments.new)
    folder = Path(arguments.out).absolute() if arguments.out else new.folder
    diff = write_diff(old, new, folder)
    lines = [
        f"{section}: {change.title}" + (f" [{change.finding.id}]" if change.finding else f" ({change.evidence})")
        for section, changes in reversed(diff.changes.items())
        for change in changes
        if section != "unchanged"
    ]
    print(printable("\n".join([*lines, *diff.warnings, diff.sentence, diff.pairing, f"Diff: {folder / 'diff.html'}"])))
    return diff.exit_code
