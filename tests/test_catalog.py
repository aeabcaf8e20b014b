"""Every collective of the torch under test has a case, or a reason here for having none."""

import subprocess
from fnmatch import fnmatchcase

from conftest import ROOT, UNDER_TEST

REASONS = {
    "dist.*object*": "pickles on top of the tensor collectives, and is never compiled",
    "dist.monitored_barrier": "a Gloo debugging aid that moves no tensor",
    "dist.recv": "the other half of dist.send's case",
    "dist.irecv": "the other half of dist.isend's case",
    "funcol.*_inplace": "Dynamo's replacements, which every compiled dist case runs",
    "*.wait_tensor*": "drawn as the `wait` and `before_graph` options of every functional case",
    "funcol.allow_inflight*": "drawn as the `before_graph` option",
    "funcol.*_backward": "run by the cases with gradients",
    "funcol.*_setup_context": "run by the cases with gradients",
}


def test_no_collective_is_forgotten(family):
    covered = {name for op in family.catalog.values() for name in (op.function, *op.also)}
    found = set(subprocess.check_output([UNDER_TEST, ROOT / "tests" / "list_collectives.py"], text=True).split())
    assert len(found) > 50
    assert not {name for name in found - covered if not any(fnmatchcase(name, glob) for glob in REASONS)}
