"""Restores earlier nights from this workflow's artifacts: `earlier_nights.py ARTIFACT FOLDER`.

The Actions cache is evicted without a word, and the findings that a night carries would go with it. This goes back from
the newest artifact until it meets a night that FOLDER has. It fails if GitHub does not answer, since a night with no
history could turn green. It runs before set-up, so it needs only the standard library.
"""

import io
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlencode
from urllib.request import Request, urlopen
from zipfile import ZipFile

_MOST_NIGHTS = 29  # with tonight, the points of a trend


def fetch(address: str) -> bytes:
    request = Request(address)
    # A download is redirected to a storage server, which must not get the token.
    request.add_unredirected_header("Authorization", f"Bearer {os.environ['GITHUB_TOKEN']}")
    with urlopen(request, timeout=120) as answer:
        return bytes(answer.read())


def artifacts(name: str) -> Iterator[dict[str, Any]]:
    """Of this branch, newest first. A fork's pull request can upload one of any name, from a branch of any name."""
    repository = f"{os.environ['GITHUB_API_URL']}/repos/{os.environ['GITHUB_REPOSITORY']}"
    listed = json.loads(fetch(f"{repository}/actions/artifacts?{urlencode({'name': name, 'per_page': 100})}"))
    for artifact in sorted(listed["artifacts"], key=lambda each: each["created_at"], reverse=True):
        run = artifact["workflow_run"]
        ours = run["head_repository_id"] == run["repository_id"] and run["head_branch"] == os.environ["GITHUB_REF_NAME"]
        if ours and not artifact["expired"]:
            yield artifact


def main(name: str, folder: Path) -> None:
    for artifact in list(artifacts(name))[:_MOST_NIGHTS]:
        archive = ZipFile(io.BytesIO(fetch(artifact["archive_download_url"])))
        night = json.loads(archive.read("night.json"))["name"] if "night.json" in archive.namelist() else ""
        if not re.fullmatch(r"\d[\d-]*", night):
            continue
        if (folder / night).exists():
            break
        archive.extractall(folder / night)
        print(f"Restored the night {night} from its artifact.")
    if not any(folder.glob("[0-9]*")):
        print(f"::warning::No earlier night of {name} is left, so tonight is compared with nothing.")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
