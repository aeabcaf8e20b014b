"""This family's answers."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random

from hypothesis import strategies as st

from harness._families.base import Family, Space, Target, only_applicable
from harness._families.collective import edits, options, strategy, survey
from harness._families.collective.build import Built, build, format_shapes, meaning, parse_shapes
from harness._families.collective.case import PLAIN_DTYPE, Case
from harness._families.collective.catalog import load_catalog
from harness._families.collective.reach import reach
from harness._families.collective.variants import vary
from harness._families.stored import Own, check_dtype, check_shape, check_world_size, foreign
from harness._families.subject import Subject
from harness._program.emit import emit
from harness._program.evaluate import evaluate, expectation
from harness._program.plain import plain_steps
from harness._program.traits import call_traits, dtype_traits, option_trait, size_traits, traits

_MOST_MISSES = 6  # variants in a row that need another function; then its source depends on what is varied
_SHAPE = r"(-|[0-9]{1,30}(x[0-9]{1,30})*)"
_USES_OF_A_RESULT = [option.name for option in (options.GRAD, options.AFTER, options.RESULT_VIEW, options.READ)]


class Collectives(Family[Case]):
    name, record = "collective", Case

    def __init__(self, cases_folder: Path) -> None:
        self.catalog = load_catalog(cases_folder)
        self.targets = {
            name: Target(name, op.path, op.doc, op.function, op.traced, op.min_size)
            for name, op in self.catalog.items()
        }

    def cases(self, space: Space) -> st.SearchStrategy[Subject]:
        return strategy.programs(self.catalog, space).map(only_applicable()(self._subject))

    def subject(self, case: Case) -> Subject:
        return self._subject(build(case, self.catalog))

    def _subject(self, built: Built) -> Subject:
        case, program = built.case, built.program
        source, states = emit(program), evaluate(program, partial(meaning, self.catalog))
        main = int(options.COMPILED_FOR.name in case.options and len(program.rounds) > 1)
        common = _option_traits(case) | dtype_traits(case.dtype)
        found = [each | common for each in traits(program, states, source, main)]
        op, expected = case.calls[-1].op, expectation(program, states)
        subject = Subject(
            self.name, case, case.to_json(), op, source, expected, found, case.dtype, *reach(built, found)
        )
        return replace(subject, plain_steps=partial(plain_steps, program, states[0]))

    def smaller(self, case: Case) -> Sequence[Case]:
        return list(edits.removals(case))

    def vetted(self, case: Case, own: Own) -> Case:
        """Its other options only pick among the values on offer."""
        check_world_size(case.world_size)
        check_dtype(case.dtype)
        if not case.calls:
            raise foreign("calls", [])
        earlier = str(case.options.get(options.COMPILED_FOR.name, ""))
        if earlier and not re.fullmatch(rf"{_SHAPE}(,{_SHAPE})*", earlier):
            raise foreign("earlier shapes", earlier)
        for shape in (*case.shapes, *(parse_shapes(earlier) if earlier else ())):
            check_shape(shape, case.world_size)
        return case

    def survey(self, space: Space, seed: int, shared_with: Sequence[int] = ()) -> Iterable[Subject]:
        return self.applicable(survey.survey(self.catalog, space, seed, shared_with))

    def refusal_survey(self, space: Space) -> Iterable[Subject]:
        return self.applicable(survey.refusal_survey(self.catalog, space))

    def variants(self, subject: Subject, *, resize: bool) -> Iterator[Subject]:
        """Distinct from each other, and always the same for one case."""
        random, misses = Random(subject.id), 0
        seen = [subject.case.shapes if resize else subject.case.seed]
        while misses < _MOST_MISSES:
            case, misses = vary(subject.case, random, resize), misses + 1
            identity = case.shapes if resize else case.seed
            for variant in self.applicable([case] * (identity not in seen)):
                if variant.source.function == subject.source.function:
                    seen.append(identity)
                    misses = 0
                    yield variant

    def sizes(self, case: Case) -> object:
        return case.shapes

    def following(self, case: Case, earlier: Case) -> Sequence[Case]:
        return [case.with_options(None, {options.COMPILED_FOR.name: format_shapes(earlier.shapes)})]

    def plainer(self, case: Case) -> Sequence[Case]:
        return list(edits.substitutions(build(case, self.catalog)))

    def essence(self, case: Case, *, last_call: bool = False) -> list[str]:
        found = {*_option_traits(case), *size_traits(case.world_size, len(case.calls)), f"dtype={case.dtype}"}
        for call in case.calls[-1:] if last_call else case.calls:
            found |= call_traits(call.op, call.shape, call.options.items())
        return sorted(t for t in found if not t.startswith(("op=", "odd_rank=")) and t != f"dtype={PLAIN_DTYPE}")

    def typical(self, case: Case) -> Sequence[Case]:
        ops = [op.name for op in self.catalog.values() if op.typical][:1]
        return [replace(case, calls=tuple(replace(call, op=op) for call in case.calls)) for op in ops]

    def bare_calls(self, case: Case) -> Sequence[Case]:
        return [edits.without(replace(case, calls=(call,)), _USES_OF_A_RESULT) for call in case.calls]


def _option_traits(case: Case) -> set[str]:
    """All shapes that a function was compiled for are one trait."""
    named = {**case.options, **{name: "another" for name in case.options if name == options.COMPILED_FOR.name}}
    return {option_trait(*option) for option in named.items()}
