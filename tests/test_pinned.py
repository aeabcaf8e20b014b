"""Stored cases keep their source and their expected values. pinned.jsonl has a digest of each.

Its cases were drawn for every operation, on 1 to 5 ranks. After a change that is meant, `python tests/test_pinned.py`
writes the digests anew.
"""

import hashlib
import json
from pathlib import Path

import torch

from harness._case import Case
from harness._catalog import load_catalog, shipped_cases
from harness._render.builder import render

PINNED = Path(__file__).with_name("pinned.jsonl")


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def spelled(expected):
    if expected is None:
        return None
    value = expected.value
    if torch.is_tensor(value):
        value = str(value.dtype), tuple(value.shape), value.tolist()
    return value, expected.role, expected.rtol, expected.signed


def pin(spec, catalog):
    program = render(Case.from_json(spec), catalog)
    values = [[{name: spelled(each) for name, each in seen.items()} for seen in rank] for rank in program.expected]
    expected = repr((values, program.must_reject, program.rejecting))
    return {"id": program.id, "source": digest(program.text), "expected": digest(expected), "spec": spec}


def pinned():
    return [json.loads(line) for line in PINNED.read_text().splitlines()]


def test_stored_cases_keep_their_source_and_expected_values(catalog):
    pins = pinned()
    assert len(pins) > 400
    assert [pin(each["spec"], catalog) for each in pins] == pins


if __name__ == "__main__":
    shipped = load_catalog(shipped_cases())
    PINNED.write_text("".join(json.dumps(pin(each["spec"], shipped)) + "\n" for each in pinned()))
