"""This family's answers."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from hypothesis import strategies as st
from pydantic import TypeAdapter

from harness._errors import ConformError
from harness._families.base import Family, Space, Target, only_applicable
from harness._families.collective.catalog import load_catalog
from harness._families.dataflow import traits as own_traits
from harness._families.dataflow.assembly import OWN_OPTIONS, Assembly
from harness._families.dataflow.edits import Editor
from harness._families.dataflow.flow import INPUT, Flow, Part
from harness._families.dataflow.motifs import MOTIFS
from harness._families.dataflow.strategy import flows
from harness._families.dataflow.survey import survey
from harness._families.stored import Own, check_dtype, check_shape, check_words, check_world_size, foreign
from harness._families.subject import Subject
from harness._passes import FILE, OFF, load_passes
from harness._program.emit import emit
from harness._program.evaluate import expectation
from harness._program.graph import Program
from harness._program.nodes import Inapplicable
from harness._program.plain import plain_steps
from harness._program.traits import dtype_traits, traits

_ADAPTER = TypeAdapter(Flow)


class Dataflow(Family[Flow]):
    name, record, built_from = "dataflow", Flow, ("collective",)

    def __init__(self, cases_folder: Path) -> None:
        self._catalog, self._passes, path = (
            load_catalog(cases_folder),
            load_passes(cases_folder).passes,
            cases_folder / FILE,
        )
        self.targets = {self.name: Target(self.name, path, long=True)} if self._passes else {}
        self._costly = [name for name, each in self._passes.items() if each.costly]
        for name, each in self._passes.items():
            if unknown := [motif for motif in each.provoked_by if motif.partition(":")[0] not in MOTIFS]:
                raise ConformError(f"{path}: pass.{name}: no graph is called {unknown[0]!r}; use {', '.join(MOTIFS)}")

    def declares(self, op: str) -> bool:
        return op in self._catalog

    def cases(self, space: Space) -> st.SearchStrategy[Subject]:
        drawn = flows(self._catalog, self._passes, space).filter(lambda flow: len(flow.calls) > 1)
        return drawn.map(only_applicable()(self.subject))

    def survey(self, space: Space, seed: int, shared_with: Sequence[int] = ()) -> Iterable[Subject]:
        """A lone rank would pass no data, so it goes to the smallest world size above that."""
        here = space.world_size == min((size for size in shared_with if size > 1), default=space.world_size)
        return self.applicable([survey(self._catalog, space, seed % 1000)] if here else [])

    def subject(self, case: Flow) -> Subject:
        if not case.calls:
            raise Inapplicable("it makes no call")
        for name, variant in case.passes.items():
            self._passes[name].settings(variant)  # a KeyError says that these case files lack it
        again = "late" in case.options or "reuse" in case.options
        assemblies = [self._assembled(case, round_) for round_ in range(1 + again)]
        case, states = replace(case, parts=tuple(assemblies[0].parts)), [each.state for each in assemblies]
        odd_rank = int(case.options.get("odd_rank", 0)) % case.world_size
        program = Program(
            case.world_size,
            tuple(each.finish() for each in assemblies),
            "dynamic" if case.options.get("dynamic") == "dynamic" else "static",
            odd_rank if "late" in case.options else None,
            compiles_backward=True,
        )
        source = replace(emit(program), passes=tuple(case.passes.items()), long=True)
        common = {f"op={self.name}", *own_traits.flow_traits(case), *own_traits.step_traits(case)}
        common |= own_traits.path_traits(case) | ({"writes"} if states[0].written else set())
        by_call = traits(program, states, source)
        common |= {"graphs_differ"} if "ranks_differ" in by_call[0] else set()
        found = [
            each | common | own_traits.call_traits(case, place) | self._value_traits(assemblies[0], place, common)
            for each, place in zip(by_call, case.call_places, strict=True)
        ]
        expected = replace(expectation(program, states), in_step=True)
        spec, dtype = _ADAPTER.dump_python(case, mode="json", exclude_defaults=True), assemblies[0].dtype(0)
        steps = partial(plain_steps, program, states[0])
        return Subject(self.name, case, spec, self.name, source, expected, found, dtype, plain_steps=steps)

    def vetted(self, case: Flow, own: Own) -> Flow:
        """A call's other options only pick among the values on offer, and so do the passes."""
        check_world_size(case.world_size)
        check_words(case.options)
        if not isinstance(odd_rank := case.options.get("odd_rank", 0), int):
            raise foreign("odd rank", odd_rank)
        for part in case.parts:
            check_shape(part.shape, case.world_size)
            check_words(
                {name: value for name, value in part.options.items() if not part.is_call or name in OWN_OPTIONS}
            )
            if not part.is_call:
                check_dtype(part.options.get("dtype", "float32"))
        return case

    def _assembled(self, case: Flow, round_: int = 0) -> Assembly:
        traced = [op for name, variant in case.passes.items() if variant != OFF for op in self._passes[name].traces]
        assembly = Assembly(case, self._catalog, traced, round_)
        for part in case.parts:
            assembly.add(part)
        return assembly

    def _value_traits(self, assembly: Assembly, place: int, common: Collection[str]) -> set[str]:
        grad = "inputs" if assembly.has_gradient(place) else "weights" if "training" in common else ""
        return dtype_traits(assembly.dtype(place)) | ({f"grad={grad}"} if grad else set())

    def _editor(self, case: Flow) -> Editor:
        assembly, stand_ins = self._assembled(case), []
        for at, part in enumerate(case.parts):
            dtype, grad = assembly.dtype(at), assembly.has_gradient(at)
            like = {"dtype": dtype if dtype != "float32" else None, "grad": "yes" if grad else None}
            stand_ins.append(
                Part(INPUT, shape=tuple(assembly.tensor(at).shape), origin=assembly.parts[at].origin).with_options(like)
                if part.of
                else part
            )
        return Editor(case, stand_ins, self._costly)

    def around(self, case: Flow, calls: Sequence[int], fired: Collection[str]) -> Sequence[Flow]:
        return list(self._editor(case).around(calls, fired))

    def smaller(self, case: Flow) -> Sequence[Flow]:
        return list(self._editor(case).removals())

    def ingredients(self, case: Flow) -> frozenset[object]:
        found: set[object] = {*case.passes.items(), *case.options.items(), *range(case.world_size)}
        found ^= {(name, OFF) for name in self._costly}  # of these, being on is the ingredient
        for part in case.parts:
            found |= {(part.origin, *option) for option in part.options.items()}
            found |= {(part.origin, part.op, at, case.parts[of].origin) for at, of in enumerate(part.of)}
        return frozenset(found)

    def plainer(self, case: Flow) -> Sequence[Flow]:
        return list(self._editor(case).substitutions())

    def at_full_cost(self, case: Flow) -> Sequence[Flow]:
        return [replace(case, passes={name: v for name, v in case.passes.items() if name not in self._costly})]

    def essence(self, case: Flow, *, last_call: bool = False) -> list[str]:
        by_call = [own_traits.call_traits(case, place) for place in case.call_places]
        if last_call:  # the call that has the most about it stands for the case
            at = max(reversed(range(len(by_call))), key=lambda at: len(by_call[at]))
            by_call = [by_call[at] | {f"op={case.calls[at].op}"}]
        found = own_traits.flow_traits(case).union(*by_call)
        beside = {trait.partition("=")[2] for trait in found if trait.startswith(("before=", "after="))}
        return sorted(found | {step for step in own_traits.step_traits(case) if step.partition("=")[2] not in beside})
