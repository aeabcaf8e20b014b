"""Stored cases keep their source and their expected values. pinned.jsonl has a digest of each.

Its cases were drawn for every operation, on 1 to 5 ranks. After a change that is meant, `python tests/test_pinned.py`
writes the digests anew.
"""

import hashlib
import json
from pathlib import Path

import torch

from harness._families.collective.family import Collectives
from harness._settings import shipped_cases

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


def pin(spec, family):
    subject = family.subject(family.load(spec))
    oracle = subject.expected
    values = [[{name: spelled(each) for name, each in seen.items()} for seen in rank] for rank in oracle.values]
    expected = repr((values, oracle.must_reject, oracle.rejecting))
    return {"id": subject.id, "source": digest(subject.source.text), "expected": digest(expected), "spec": spec}


def pinned():
    return [json.loads(line) for line in PINNED.read_text().splitlines()]


def test_stored_cases_keep_their_source_and_expected_values(family):
    pins = pinned()
    assert len(pins) > 400
    assert [pin(each["spec"], family) for each in pins] == pins


if __name__ == "__main__":
    shipped = Collectives(shipped_cases())
    PINNED.write_text("".join(json.dumps(pin(each["spec"], shipped)) + "\n" for each in pinned()))
