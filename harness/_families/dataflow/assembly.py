"""Turns the parts of a flow into the nodes of one round, and evaluates them as it goes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from random import Random

import torch

from harness._families.collective import options
from harness._families.collective.build import Catalog
from harness._families.collective.builder import Builder, Setting
from harness._families.collective.options import Choices, Picker
from harness._families.dataflow.calls import CHECKPOINT, LATE_WAIT, RESULT, CallWriter, Misfit
from harness._families.dataflow.exact import Dyadic
from harness._families.dataflow.flow import INPUT, Flow, Part
from harness._families.dataflow.steps import STEPS
from harness._program.evaluate import backpropagate
from harness._program.graph import Graph, Variable
from harness._program.layouts import layouts_for
from harness._program.nodes import Inapplicable, Shape, Statement
from harness._program.state import State, shares_storage

_PERIOD = 11  # of an input's values: a prime that no size here is a multiple of
OWN_OPTIONS = (CHECKPOINT.name, RESULT.name)
# How many nodes, exchanges and by-products there were, the calls in flight, and the waits to come.
_Mark = tuple[int, int, int, dict[Variable, list[torch.Tensor]], dict[str, Statement]]


class Assembly:
    """`flow` gives all but the parts, which are added one by one. `traced` are the operations that Dynamo traces."""

    def __init__(
        self,
        flow: Flow,
        catalog: Catalog,
        traced: Sequence[str],
        round_: int = 0,
        has_function: Callable[[str], bool] = lambda _: True,
    ) -> None:
        self._has_function = has_function
        self._flow, self._catalog, self._traced, self._round = flow, catalog, traced, round_
        self._everyone, resized = tuple(range(flow.world_size)), flow.options.get(options.REUSE.name) == "sizes"
        self._growth = 1 + round_ * resized
        # As for a program of several calls, of which the case files make none invalid.
        setting = Setting(self._everyone, "float32", 2, flow.seed, 0, "none", False, resized, Choices(flow.options))
        self._builder = Builder(setting)
        self.state = self._builder.state = State(flow.world_size, Dyadic())
        self.parts: list[Part] = []  # without the options that had no effect
        self.values: list[Variable] = []  # by part
        self._spans: list[tuple[int, int]] = []  # of each part's nodes
        self._by_products: list[Variable] = []  # a call's further results
        self._frozen: list[torch.Tensor] = []  # that nothing may write to
        self._late: dict[str, Statement] = {}  # waits still to come, by result

    def tensor(self, place: int) -> torch.Tensor:
        value = self.values[place]
        return self.state.tensors(value.name, value.ranks)[0]

    def dtype(self, place: int) -> str:
        return str(self.tensor(place).dtype).removeprefix("torch.")

    def is_uniform(self, place: int) -> bool:
        value = self.values[place]
        return len({each.shape for each in self.state.tensors(value.name, value.ranks)}) == 1

    def has_gradient(self, place: int) -> bool:
        value = self.values[place]
        return any(each.requires_grad for each in self.state.tensors(value.name, value.ranks))

    def add(self, part: Part, pick: Picker | None = None) -> int:
        """Gives its place. If it raises Inapplicable, the assembly is as it was, but for values that it wrote to."""
        if not all(0 <= at < len(self.parts) and self.is_uniform(at) for at in part.of):
            raise Inapplicable("an operand is missing, or differs in shape between ranks")
        for at in part.of:
            self._wait_for(self.values[at].name)
        start, written = self._mark(), len(self.state.written)
        try:
            if part.op == INPUT:
                value = self._input(part)
            elif part.op in STEPS:
                value = self._step(part)
            else:
                part, value = self._call(part, pick)
            self._check(part, value, self.state.written[written:])
        except (Inapplicable, RuntimeError, IndexError) as error:  # torch's own, where shapes or dtypes do not fit
            self._return_to(start)
            raise Inapplicable(str(error)) from None
        self.parts.append(part if part.origin is not None else replace(part, origin=len(self.parts)))
        self.values.append(value)
        self._spans.append((start[0], len(self._builder.nodes)))
        return len(self.parts) - 1

    def finish(self) -> Graph:
        """It returns what nothing else uses, and backpropagates from all of that."""
        builder, used = self._builder, {at for part in self.parts for at in part.of}
        for name in list(self._late):
            self._wait_for(name)
        returned = list(self._by_products)
        for at, (part, value) in enumerate(zip(self.parts, self.values, strict=True)):
            use = part.options.get(RESULT.name)
            if use == "kept" or not (at in used or use or part.op == INPUT):
                returned.append(value)
            elif at not in used:
                self._settle(value)
        returned = list({value.name: value for value in returned}.values())
        live = [each for each in returned if any(t.requires_grad for t in self.state.tensors(each.name, each.ranks))]
        seeds = tuple((value, self._seed(value)) for value in live)
        graph = Graph(tuple(builder.nodes), tuple(returned), seeds=seeds, checkpointed=self._blocks() if live else ())
        backpropagate(graph, self.state)
        return graph

    def _input(self, part: Part) -> Variable:
        shape = tuple(size * self._growth if size > 1 else size for size in part.shape)
        dtype, choices = str(part.options.get("dtype", "float32")), Choices(part.options)
        possible = layouts_for([shape], expanded=False)
        layouts = [choices.take(options.LAYOUT.among(possible))] * len(self._everyone)
        if (odd := choices.take(options.ODD_LAYOUT.among(["same", *possible]))) != "same":
            layouts[self._builder.setting.odd_rank] = odd
        numbers = range(2) if part.options.get("fill") == "bits" else range(1, 4 if dtype.endswith("16") else 10)
        draws = (Random(f"{self._flow.seed} {len(self.parts)} {rank} {self._round}") for rank in self._everyone)
        fill = [tuple(draw.choices(numbers, k=_PERIOD)) for draw in draws]
        leaf = part.options.get("grad") == "yes"
        name = self._builder.tensor("x", [shape] * len(fill), layouts, fill, dtype=dtype, leaf=leaf)
        return Variable(name, self._everyone)

    def _step(self, part: Part) -> Variable:
        builder, kind, operands = self._builder, STEPS[part.op], [self.values[at] for at in part.of]
        ranks = tuple(rank for rank in self._everyone if all(rank in each.ranks for each in operands))
        if len(operands) != kind.operands or not ranks:
            raise Inapplicable("no rank has all its operands")
        if not kind.differentiable and any(map(self.has_gradient, part.of)):
            raise Inapplicable("it has no gradient")
        held = [builder.state.tensors(each.name, ranks) for each in operands]
        if kind.effect == "writes":
            if any(shares_storage(target, other) for target in held[0] for other in (self._frozen, *held[1:])):
                raise Inapplicable("it would write to what is read")
            builder.add(*builder.waits(operands[0].name, ranks))
        elif part.op == "picked":
            if len({(each[0].shape, each[0].dtype) for each in held}) > 1:
                raise Inapplicable("the ranks would go on with unlike tensors")
            for operand in operands:
                self._settle(operand)
        facts = {"dtype": part.options.get("dtype", "float32"), "size": len(self._everyone)}
        source = kind.source.format(*(each.name for each in operands), **facts, odd=builder.setting.odd_rank)
        written = "in_place" if kind.effect == "writes" else part.op
        name = builder.step("t", written, source, ranks, arithmetic=kind.effect != "view")
        if kind.effect == "unsure":
            same = builder.state.tensors(name, ranks)
            copied = part.op == "cast" and same[0].dtype != held[0][0].dtype
            self._frozen += [] if copied else [*same, *(tensor for each in held for tensor in each)]
        return Variable(name, ranks)

    def _call(self, part: Part, pick: Picker | None) -> tuple[Part, Variable]:
        builder, op, differentiated = self._builder, self._catalog[part.op], any(map(self.has_gradient, part.of))
        if differentiated and not op.differentiable:
            raise Inapplicable("it has no gradient")
        builder.setting = replace(
            builder.setting, dtype=self.dtype(part.of[0]), grad="inputs" if differentiated else "none"
        )
        choices = Choices(part.options, pick)
        writer = self._written(part, choices, tuple(self.tensor(part.of[0]).shape))
        node, members = writer.node, writer.node.ranks
        waits = {
            name: s for name in writer.results for s in node.statements if s.source.endswith(f"wait_tensor({name})")
        }
        # Only the raw ops leave the wait to the program. Dynamo waits for any other at once.
        if waits and node.requires[0].startswith("torch.ops") and choices.flag(LATE_WAIT):
            node = replace(node, statements=tuple(each for each in node.statements if each not in waits.values()))
            self._late |= waits
            builder.in_flight |= {Variable(name, members): writer.exchange.passed for name in waits}
        taken = tuple(sorted(choices.taken.items()))
        builder.nodes.append(
            replace(node, options=taken, traced=node.traced or (not op.traced and op.name in self._traced))
        )
        if not all(map(self._has_function, node.requires)):
            raise Inapplicable("this torch lacks it")
        lead, *others = (Variable(name, members) for name in writer.results)
        for result in others:
            self._require_room(result)
        self._by_products += others
        own = {name: value for name, value in part.options.items() if name in OWN_OPTIONS}
        read = set(writer.exchange.operands)
        used = tuple(at for at in part.of if self.values[at].name in read)
        return Part(part.op, used or part.of[:1], origin=part.origin).with_options({**choices.taken, **own}), lead

    def _written(self, part: Part, choices: Choices, shape: Shape) -> CallWriter:
        """With the block for which the case file asks for an input of this shape."""
        start, block, given = self._mark(), shape, [self.values[at] for at in part.of]
        for _ in range(3):
            try:
                writer = CallWriter(self._builder, self._catalog[part.op], block, choices, given)
                writer.describe()
                return writer
            except Misfit as misfit:
                self._return_to(start)
                wanted = misfit.wanted[-len(shape) :] if shape else ()
                if len(misfit.wanted) != len(shape):
                    block = block[1:]
                else:
                    block = tuple(b * s // max(w, 1) for b, s, w in zip(block, shape, wanted, strict=False))
                if 0 in block:
                    break
        raise Inapplicable("it takes no input of this shape")

    def _check(self, part: Part, value: Variable, written: Sequence[torch.Tensor]) -> None:
        tensors = self.state.tensors(value.name, value.ranks)
        if any(not each.numel() or not each.dim() for each in tensors) or not self.state.is_exact(
            value.name, value.ranks
        ):
            raise Inapplicable("a value is empty, 0-d or unspecified")
        if part.is_call:
            self._require_room(value)
        if any(shares_storage(each, self._frozen) for each in written):
            raise Inapplicable("it would write to what is read")
        differentiated = any(each.requires_grad for each in tensors)
        if differentiated and value.ranks != self._everyone:
            raise Inapplicable("only some ranks would make the calls of the backward pass")
        if CHECKPOINT.name in part.options and (written or not differentiated):
            raise Inapplicable("running it again would not give the same")
        if differentiated:  # the backward pass may read these
            operands = (self.values[at] for at in part.of)
            self._frozen += [*tensors, *(t for each in operands for t in self.state.tensors(each.name, each.ranks))]

    def _require_room(self, value: Variable) -> None:
        for tensor in self.state.tensors(value.name, value.ranks):
            self.state.semantics.require_room(tensor)

    def _wait_for(self, name: str) -> None:
        if wait := self._late.pop(name, None):
            self._builder.add(wait)
            self._builder.in_flight.pop(Variable(name, wait.ranks), None)

    def _settle(self, value: Variable) -> None:
        """Eager would leave a call running whose result a rank never reads. The compiler is to see it unused."""
        builder, held = self._builder, self.state.tensors(value.name, value.ranks)
        for result in list(builder.in_flight):
            if any(shares_storage(each, held) for each in self.state.tensors(result.name, result.ranks)):
                del builder.in_flight[result]
                wait = f"if not torch.compiler.is_compiling(): funcol.wait_tensor({result.name})"
                builder.add(builder.statement(wait, result.ranks))

    def _seed(self, output: Variable) -> str:
        tensors = self.state.tensors(output.name, output.ranks)
        fill = [tuple(1 + (rank + at * at) % 2 for at in range(5)) for rank in output.ranks]
        shapes, dtype = [tuple(each.shape) for each in tensors], str(tensors[0].dtype).removeprefix("torch.")
        return self._builder.tensor("grad", shapes, ["contiguous"] * len(fill), fill, dtype=dtype, watched=False)

    def _blocks(self) -> tuple[tuple[int, int], ...]:
        """Neighbouring parts that are checkpointed share a block, unless a wait comes between them."""
        places = [at for at, part in enumerate(self.parts) if part.op != INPUT]
        blocks = []
        for marked, run in groupby(places, lambda at: CHECKPOINT.name in self.parts[at].options):
            first, *rest = run
            start, end = self._spans[first][0], self._spans[[first, *rest][-1]][1]
            if marked and not any(isinstance(node, Statement) for node in self._builder.nodes[start:end]):
                blocks.append((start, end))
        return tuple(blocks)

    def _mark(self) -> _Mark:
        builder = self._builder
        sizes = len(builder.nodes), len(self.state.exchanges), len(self._by_products)
        return *sizes, dict(builder.in_flight), dict(self._late)

    def _return_to(self, mark: _Mark) -> None:
        nodes, exchanges, by_products, self._builder.in_flight, self._late = mark
        del self._builder.nodes[nodes:], self.state.exchanges[exchanges:], self._by_products[by_products:]
