"""This family's answers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

import torch
from hypothesis import strategies as st
from pydantic import TypeAdapter

from harness._families.base import Family, Space, Target
from harness._families.dtensor import edits, placements, stored
from harness._families.dtensor.case import PREFIX, Call, Case
from harness._families.dtensor.catalog import FILE, Catalog, load_catalog
from harness._families.dtensor.library import Library
from harness._families.dtensor.oracle import ALL_RUNS, FIRST_RUNS, Oracle
from harness._families.dtensor.strategy import subjects
from harness._families.dtensor.writer import source
from harness._families.stored import Own
from harness._families.subject import Subject
from harness._program.forms import Expectation
from harness._program.nodes import Inapplicable, Refusal
from harness._program.traits import dtype_traits
from harness._worker.planning import GAVE_UP

_ADAPTER = TypeAdapter(Case)
_DOC = "https://docs.pytorch.org/docs/stable/distributed.tensor.html"
POINTWISE = "pointwise"


class DTensors(Family[Case]):
    name, record, audited = "dtensor", Case, True

    def __init__(self, cases_folder: Path) -> None:
        catalog, self._path = load_catalog(cases_folder), cases_folder / FILE
        self._catalog, self._library = catalog or Catalog(), catalog and Library(catalog)
        self._refusals = (*(Refusal(e.reason, e.error) for e in self._catalog.refusal), Refusal(GAVE_UP, GAVE_UP))

    @cached_property
    def targets(self) -> Mapping[str, Target]:  # type: ignore[override]
        ops = [PREFIX + name for name in self._library.names] if self._library else []
        return {op: Target(op, self._path, _DOC, traced=False, min_size=2, pooled=True) for op in ops}

    def declares(self, op: str) -> bool:
        return op.startswith(PREFIX)  # a case holds its own code

    def cases(self, space: Space) -> st.SearchStrategy[Subject]:
        return subjects(self._library, space, self.subject) if self._library else st.nothing()

    def subject(self, case: Case) -> Subject:
        self._check(case)
        oracle = Oracle(case)
        self._check_aliases(case, oracle)
        if any("out=" in call.code for call in case.calls) and any(
            oracle.values[f"x{at}"].shape != each.shape for at, each in enumerate(case.operands)
        ):
            raise Inapplicable("it resizes its `out`, which is deprecated")
        ops = tuple(call.op for call in case.calls)

        def expectation(runs: int) -> Expectation:
            return Expectation([[oracle.expected(runs)]] * case.world_size, ops, refusals=self._refusals, sharded=True)

        expected = replace(expectation(FIRST_RUNS), measured=cache(lambda: expectation(ALL_RUNS)))
        judged = [
            each for each in expected.at(0, 0).values() if each and each.role != "input" and each.value is not None
        ]
        if not judged:
            raise Inapplicable("rounding decides all that it computes")
        made = [f"dtype={dtype}".replace("torch.", "") for dtype in oracle.dtypes]  # a backend may refuse to move one
        traits = [frozenset([*self._traits(case, call), *made]) for call in case.calls]
        return Subject(
            self.name,
            case,
            _ADAPTER.dump_python(case, mode="json", exclude_defaults=True),
            ops[-1],
            source(case, oracle.incoming, whole=False),
            expected,
            traits,
            case.operands[0].dtype,
            covers=frozenset(POINTWISE if torch.Tag.pointwise in op.tags else str(op) for op in oracle.last_ops),
            telling=any(not isinstance(each.value, torch.Tensor) or each.value.numel() for each in judged),
            control=source(case, oracle.incoming, whole=True),
        )

    def vetted(self, case: Case, own: Own) -> Case:
        trusted = [code for extra in self._catalog.extra for code in extra.code]
        trusted += [call.code for each in own.witnesses if isinstance(each, Case) for call in each.calls]
        stored.check(case, trusted)
        return case

    def _check(self, case: Case) -> None:
        known = {f"x{at}" for at in range(len(case.operands))}
        for operand in case.operands:
            placements.check(operand, case.mesh)
        if case.incoming:
            placements.check(
                replace(case.operands[0], placements=placements.within(case.incoming, 0), dtype="float32"), case.mesh
            )
        for at, call in enumerate(case.calls):
            if not (call.names and known >= set(call.names)):
                raise Inapplicable("a call uses no tensor, or one that is not there")
            known.add(f"y{at}")
            if call.to:
                self._check_destination(case, at)
        if not case.calls or any(each.grad for each in case.operands) != bool(case.incoming):
            raise Inapplicable("it makes no call, or has only one of `grad` and `incoming`")

    def _check_destination(self, case: Case, at: int) -> None:
        """`redistribute` makes no Partial, and shards only a dimension that is there."""
        call, moved = case.calls[at], case.calls[at].moved
        before = ("R",) * len(case.mesh)
        if not moved:
            dims = 1
        elif moved[0] == "x":
            operand = case.operands[int(moved[1:])]
            dims, before = len(operand.shape), operand.placements
        else:
            dims = _earlier(case, int(moved[1:])).values["result"].dim()
        fits = len(call.to) == len(case.mesh) and placements.within(call.to, dims) == call.to
        if not fits or any(new[0] == "P" and new != old for old, new in zip(before, call.to, strict=True)):
            raise Inapplicable("a tensor cannot be moved to these placements")

    def _check_aliases(self, case: Case, oracle: Oracle) -> None:
        """What a write reaches is defined only through views that are documented as such."""
        for at, call in enumerate(case.calls[: max(oracle.writing, default=0)]):
            name = call.op.removeprefix(PREFIX)
            unsure = at in oracle.aliasing and at not in oracle.writing and name not in self._catalog.views
            if unsure or name in self._catalog.may_alias:
                raise Inapplicable("it writes to a tensor that may or may not be a view")

    def _traits(self, case: Case, call: Call) -> Iterator[str]:
        operands = case.operands_of(call)
        yield from (f"op={call.op}", f"family={self.name}", *dtype_traits(case.operands[0].dtype))
        for each in operands:
            yield from placements.traits(placements.kinds(each.shape, each.placements, case.mesh))
        flags = {
            "2d": len(case.mesh) > 1,
            "backward": bool(case.incoming),
            "chained": len(case.calls) > 1,
            "no_elements": any(0 in each.shape for each in operands),
            "out": "out=" in call.code,
        }
        yield from (name for name, holds in flags.items() if holds)

    def placed(self, case: Case) -> list[str]:
        call = case.calls[-1]
        found = [placements.kinds(each.shape, each.placements, case.mesh) for each in case.operands_of(call)]
        found += [{"chained"}] * any(name[0] == "y" for name in call.names)
        kinds = set().union(*found) - {"replicate"} or {"replicate"}
        return sorted(kinds | ({"2d"} if len(case.mesh) > 1 else set()) | ({"backward"} if case.incoming else set()))

    def _resizable(self, case: Case) -> bool:
        return not any(call.op.removeprefix(PREFIX) in self._catalog.as_sampled for call in case.calls)

    def resized(self, case: Case, world_size: int) -> list[Case]:
        return []  # its placements belong to its mesh

    def smaller(self, case: Case) -> Sequence[Case]:
        return list(edits.smaller(case, resize=self._resizable(case)))

    def plainer(self, case: Case) -> Sequence[Case]:
        return list(edits.plainer(case, resize=self._resizable(case)))

    def essence(self, case: Case, *, last_call: bool = False) -> list[str]:
        found = {trait for call in case.calls[-1 if last_call else 0 :] for trait in self._traits(case, call)}
        plain = {"placed=replicate", "placed=even", "placed=partial", "dtype=float32"}
        plain |= {"placed=shard"} if "placed=uneven" in found else set()
        plain |= {"placed=uneven"} if "placed=empty" in found else set()
        return sorted(each for each in found - plain if not each.startswith(("op=", "family=", "kind=")))


def _earlier(case: Case, at: int) -> Oracle:
    """Of the calls up to this one."""
    operands = tuple(replace(each, grad=False) for each in case.operands)
    return Oracle(Case(case.mesh, operands, case.calls[: at + 1]))
