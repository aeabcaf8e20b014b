"""`conform report`."""

import argparse
import sys

from harness._report.build import build_report
from harness._report.index import Row, write_index
from harness._store import merge, writer
from harness._store.reader import StoredRun


def main(arguments: argparse.Namespace) -> int:
    runs = [StoredRun.open(folder) for folder in arguments.runs]
    if len(runs) > 1 and merge.are_shards(runs):
        merge.check_shards(runs)
        runs = [merge.merge_shards(runs, writer.create_run_folder(arguments.out))]
    for stored in runs:
        build_report(stored)
        for warning in stored.warnings:
            print(f"conform: {stored.folder}: {warning}", file=sys.stderr)
    if len(runs) == 1:
        print(f"Report: {runs[0].folder / 'report.html'}")
        return 0
    folder = writer.create_folder(arguments.out, "matrix-")
    names = [stored.folder.name for stored in runs]
    unique = len(set(names)) == len(names)
    write_index(
        folder, [Row(name if unique else given, s) for name, given, s in zip(names, arguments.runs, runs, strict=True)]
    )
    print(f"Report: {folder / 'index.html'}")
    return 0
