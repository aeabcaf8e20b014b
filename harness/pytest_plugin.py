"""The `conform_check` fixture, for projects that name this plugin.

It has no entry point: pytest would import `harness` in every run, which breaks a project with a module of that name.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

import harness

__all__ = ["conform_check"]


@pytest.fixture
def conform_check(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Callable[..., None]:
    """Call it as `harness.check`, with paths that start from the test's folder. Any finding fails the test."""

    def check(*files: str | Path, **options: Any) -> None:
        __tracebackhide__ = True
        options.setdefault("out", tmp_path_factory.mktemp("conform"))
        if findings := harness.check(*(request.path.parent / file for file in files), **options):
            pytest.fail("\n".join(map(str, findings)), pytrace=False)

    return check
