"""Joins the shards of one run into a folder of their own."""

from collections.abc import Sequence
from pathlib import Path

from harness._errors import ConformError
from harness._store import writer
from harness._store.reader import StoredRun


def are_shards(runs: Sequence[StoredRun]) -> bool:
    return all(stored.run.settings.get("shard") for stored in runs)


def check_shards(runs: Sequence[StoredRun]) -> None:
    def setup(stored: StoredRun) -> object:
        settings, environment = stored.run.settings, stored.run.environment
        keys = (
            "profile",
            "world_sizes",
            "modes",
            "families",
            "passes",
            "config",
            "keyword",
            "strict",
            "fix",
            "baseline",
        )
        chosen = [settings.get(key) for key in keys]
        return (settings["shard"][1], chosen, environment["torch"], environment["device"], environment["backend"])

    numbers = [stored.run.settings["shard"][0] for stored in runs]
    if any(setup(stored) != setup(runs[0]) for stored in runs) or len(set(numbers)) < len(numbers):
        raise ConformError("these are not different shards of one run; merge each run's shards separately")


def merge_shards(runs: Sequence[StoredRun], folder: Path) -> StoredRun:
    for journal in (writer.RESULTS, writer.SKIPPED, writer.FINDINGS, writer.NOTES):
        paths = [path for stored in runs if (path := stored.folder / journal).exists()]
        # A shard that was killed may end in half a line, which must not swallow the next shard's first.
        writer.write(
            folder / journal, "".join(path.read_text("utf-8", "replace").rstrip("\n") + "\n" for path in paths)
        )
    run = runs[0].run.model_copy(deep=True)
    count = run.settings.pop("shard")[1]
    missing = set(range(1, count + 1)) - {stored.run.settings["shard"][0] for stored in runs}
    run.problems = [f"shard {number} of {count} is missing" for number in sorted(missing)]
    run.status = "complete" if all(stored.run.status == "complete" for stored in runs) else "interrupted"
    run.seconds = max(stored.run.seconds for stored in runs)
    return StoredRun(folder, run)
