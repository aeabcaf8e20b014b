"""Data flows one way, so no step imports a later one."""

import re

import pytest

from conftest import ROOT

# Drawing renders, so as imports go it comes second.
STEPS = ["_render", "_draw", "_run", "_judge", "_store", "_triage", "_report", "_session"]


@pytest.mark.parametrize("step", STEPS)
def test_a_step_imports_no_later_step(step):
    sources = [path.read_text() for path in (ROOT / "harness" / step).glob("*.py")]
    imported = {name for source in sources for name in re.findall(r"from harness\.(\w+)", source)}
    assert imported
    assert not imported & set(STEPS[STEPS.index(step) + 1 :])
