"""Writes one call as nodes: the side of a Site that deals in names and source, and never in results."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from harness._families.collective import options
from harness._families.collective.builder import Builder
from harness._families.collective.operands import Operands
from harness._families.collective.operation import Operation
from harness._families.collective.options import Choices, Group, Option
from harness._program import reductions
from harness._program.emit import by_rank
from harness._program.graph import Variable
from harness._program.nodes import Collective, Listed, Ranks, Reduction, Refusal, Shape, Value
from harness._program.values import kind

LEGACY = "torch.ops.c10d_functional."


class Writer:
    """Sequences have one item for each member of the group. What a method returns must be plain data: see Recorder."""

    def __init__(self, builder: Builder, op: Operation, shape: Shape, choices: Choices) -> None:
        self._builder, self._setting, self._op, self._choices = builder, builder.setting, op, choices
        self._members = self._choose_members()
        self._in_default_group = self._members == self._setting.everyone
        spellings = [n for n in op.also if self._setting.grad != "inputs" or not n.startswith(LEGACY)]
        self._function = choices.take(options.NAME.among([op.function, *spellings]))
        self._operands = Operands(builder, choices, self._members)
        self._pending: list[str] = []  # what the next statements write to
        self.node = Collective(op.name, self._members, (), shape, requires=(self._function,), traced=op.traced)
        self.exchange = builder.state.exchange(self._members)
        self.results: list[str] = []
        self.may_be_outputs = False  # what it returns may be the outputs that it was given

    def begin(self) -> tuple[str, str, str]:
        return self._function, self._setting.dtype, self._setting.grad

    def choose(self, option: Option[Any]) -> int:
        """The index of the value, which itself need not be plain data."""
        return option.values.index(self._choices.take(option))

    def root(self) -> int:
        size = len(self._members)
        return (self._choices.take(options.ROOT.among(range(size))) + self._setting.round) % size

    def peer(self, keyword: str, ranks: Sequence[int]) -> str:
        if self._op.module == "dist" and self._choices.flag(options.GROUP_RANK):
            return f"group_{keyword}={self.argument(keyword, ranks)}"
        return f"{keyword}={self.argument(keyword, [self._members[rank] for rank in ranks])}"

    def argument(self, name: str, values: Sequence[object]) -> str:
        source = by_rank(self._operands.for_world(values))
        return self._builder.constant(name, source) if source.endswith("[rank]") or self._setting.reused else source

    def reduction(self) -> tuple[Reduction, str]:
        setting, module = self._setting, self._op.module
        names = [n for n in reductions.reductions_for(setting.torch_dtype) if n != "premul_sum" or module == "dist"]
        if setting.grad == "inputs" and setting.calls > 1:
            names = ["sum"]  # the others' gradients are exact only on their own
        name = self._operands.reduction = self._choices.take(options.REDUCE.among(names))
        self.node = replace(self.node, reduction=name)
        if setting.grad == "inputs" and name != "sum":
            self.may_refuse("no backward for this reduce op", r"backward only supports|not supported|only .*sum")
        if name == "premul_sum":
            self.may_refuse("Dynamo has no form of PREMUL_SUM", r"Unsupported all_reduce op|unhashable", untraced=True)
            return name, f"dist._make_nccl_premul_sum({reductions.PREMUL_FACTOR})"
        return name, repr(name) if module == "funcol" else f"dist.ReduceOp.{name.upper()}"

    def input(self, shapes: Sequence[Shape], isolated: bool) -> str:
        return self._operands.flowing(shapes, isolated=isolated)

    def second_dtype(self) -> str:
        """Empty for the case's own. Any other is wider and of its kind, so the same reduce ops stay exact."""
        wider = {"float": "float64", "int": "int64"}.get(kind(self._setting.torch_dtype), self._setting.dtype)
        return (
            wider
            if self._choices.take(options.SECOND_DTYPE.where(wider=wider != self._setting.dtype)) == "wider"
            else ""
        )

    def fresh(self, shapes: Sequence[Shape], dtype: str) -> str:
        return self._operands.fresh(shapes, dtype)

    def listed(self, stem: str, names: Sequence[str], only: int | None) -> str:
        return self._operands.listed(stem, names, only)

    def output(self, shapes: Sequence[Shape], receivers: Ranks, checks: Sequence[str], dtype: str) -> tuple[str, str]:
        """Its name, and its flaw. `receivers` are the ranks that the call gives a result."""
        setting, dtype = self._setting, dtype or self._setting.dtype
        simple = setting.calls == 1 and setting.grad == "none" and not self._builder.outside
        flaws = checks if simple and all(0 not in shape for shape in (*shapes, self.node.shape)) else ()
        flaw = self._choices.take(options.INVALID.among(["no", *flaws]))
        if flaw == "dtype":
            dtype = "int64" if dtype != "int64" else "float32"
        elif flaw == "longer":
            shapes = [(shape[0] + 1, *shape[1:]) if shape else (2,) for shape in shapes]
        elif flaw == "extra_dim":
            shapes = [(3, *shape) for shape in shapes]
        name = self._operands.blank(shapes, dtype)
        if flaw == "no":
            self._pending.append(name)
        else:
            self.must_reject(f"an output of the wrong {'dtype' if flaw == 'dtype' else 'size'}", receivers)
        return name, flaw

    def overwritten(self, name: str, index: int | None) -> str:
        if index is not None:
            name = next(n for n in self._builder.nodes if isinstance(n, Listed) and n.name == name).items[index]
        self._pending.append(name)
        return name

    def group(self) -> str:
        if self._in_default_group:
            return "dist.group.WORLD"
        return self._builder.constant("group", f"subgroup{self._members}")

    def run(self, arguments: Sequence[str]) -> None:
        if not self._in_default_group or self._choices.flag(options.EXPLICIT_GROUP):
            arguments = [*arguments, f"group={self.group()}"]
        call, started = (f"{self._function}({', '.join([*arguments, *more])})" for more in ([], ["async_op=True"]))
        if self._builder.outside:
            self.node, call = replace(self.node, in_flight=True), started
        elif self._op.takes_async_op and self._choices.flag(options.ASYNC):
            self.node, call = replace(self.node, traced=False), f"{started}.wait()"
        elif self._choices.flag(options.CHECK_RETURN):
            name = self._builder.name("returned")
            self._builder.returned.append(Variable(name, self._members, "return"))
            call = f"{name} = {call}"
        self.lines([call])

    def lines(self, sources: Sequence[str]) -> None:
        waits = [wait for name in self._pending for wait in self._builder.waits(name, self._members)]
        own = [self._builder.statement(source, self._members) for source in sources]
        self.node = replace(self.node, statements=(*self.node.statements, *waits, *own))
        self.results, self._pending = self.results + self._pending, []

    def call_for(self, count: int, arguments: Sequence[str], unpack: bool) -> tuple[str, ...]:
        """A call that returns `count` tensors. Gives their names."""
        legacy, functional = self._function.startswith(LEGACY), self._op.module == "funcol"
        if legacy:
            self.group()  # a rank list names a group that must exist already
            group = f'"", {list(self._members)}, {len(self._members)}'
        else:
            group = self._functional_group() if functional else f"group={self.group()}"
        names = [self._builder.name("y") for _ in range(count)]
        target = f"[{', '.join(names)}]" if unpack else names[0]
        self.may_be_outputs = bool(self._pending)
        self.lines([f"{target} = {self._function}({', '.join([*arguments, group])})"])
        wait = "yes" if legacy else self._choices.take(options.WAIT.where(together=unpack)) if functional else "no"
        if wait == "together":
            self.requires("funcol.wait_tensors")
            self.lines([f"{target} = funcol.wait_tensors({target})"])
        for name in names if wait != "together" else ():
            if wait == "yes":
                self.lines([f"{name} = {LEGACY if legacy else 'funcol.'}wait_tensor({name})"])
            elif functional:
                self._builder.in_flight[Variable(name, self._members)] = self.exchange.passed
        self.results = names
        return tuple(names)

    def must_reject(self, what: str, ranks: Ranks) -> None:
        self.node = replace(self.node, must_reject=what, rejecting=(*self.node.rejecting, *ranks))

    def may_refuse(self, reason: str, pattern: str, *, untraced: bool = False) -> None:
        refusals = *self.node.refusals, Refusal(reason, pattern)
        self.node = replace(self.node, refusals=refusals, traced=self.node.traced and not untraced)

    def requires(self, name: str) -> None:
        self.node = replace(self.node, requires=(*self.node.requires, name))

    def _choose_members(self) -> Ranks:
        setting, everyone = self._setting, self._setting.everyone
        subsets: dict[Group, Ranks] = {"last": everyone[1:], "first": everyone[:-1], "even": everyone[::2]}
        groups: dict[Group, Ranks] = {"world": everyone}
        # A backward pass must reach each call on all its ranks, which mixed groups cannot promise.
        for name, ranks in subsets.items() if setting.grad != "inputs" or setting.calls == 1 else ():
            if len(ranks) >= self._op.min_size and ranks not in groups.values():
                groups[name] = ranks
        option = options.GROUP if len(everyone) > 2 else options.LONE_GROUP
        return groups[self._choices.take(option.among(groups))]

    def _functional_group(self) -> str:
        """One of the spellings that the functional collectives document."""
        members = self._members
        spelling = self._choices.take(options.GROUP_AS.where(nested_ranks=members == self._setting.everyone))
        if spelling == "mesh":
            return self._builder.constant("group", f"mesh(device, {members})")
        if spelling == "mesh_dim":
            return f"({self._builder.constant('group', f'mesh(device, ({members},))')}, 1)"
        group = self.group()
        others = {"name": f"{group}.group_name", "ranks": str(list(members)), "nested_ranks": str([list(members)])}
        return others.get(spelling, group)


class Recorder:
    """Stands in for a Writer, and keeps its answers. With no Writer it gives these again, in order.

    So the oracle can run a case file on the operands of a finished program, and nothing is drawn or built twice.
    """

    def __init__(self, writer: Writer | None, answers: Sequence[Value | tuple[Value, ...]] = ()) -> None:
        self._writer, self.answers = writer, list(answers)

    def __getattr__(self, method: str) -> Any:
        def answer(*arguments: Any, **keywords: Any) -> Any:
            if self._writer is None:
                return self.answers.pop(0)
            given = getattr(self._writer, method)(*arguments, **keywords)
            self.answers.append("" if given is None else given)  # TOML has no None
            return given

        return answer

    def as_writer(self) -> Writer:
        return cast(Writer, self)
