"""Simpler flows. A part that is cut leaves an input of its shape, so the rest of the graph stays as it was."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from harness._families.dataflow.flow import INPUT, Flow, Part
from harness._families.dataflow.steps import STEPS
from harness._passes import OFF, ON

_FEW = 4  # calls; up to here they are cut one at a time


class Editor:
    """`stand_ins` has, for each part, an input that is like its value. The `costly` passes are kept off."""

    def __init__(self, flow: Flow, stand_ins: Sequence[Part], costly: Collection[str] = ()) -> None:
        self._cheap = dict.fromkeys(costly, OFF)
        self._flow, self._stand_ins, self._calls = flow, stand_ins, flow.call_places
        self._steps = [at for at, part in enumerate(flow.parts) if part.op in STEPS]

    def around(self, calls: Sequence[int], fired: Collection[str]) -> Iterator[Flow]:
        """Under the passes that fired, and with only the suspected call, its like, or what it stems from."""
        flow = self._flow
        passes = {name: variant for name, variant in flow.passes.items() if name in fired or variant == OFF}
        passes = dict(sorted((passes | self._cheap).items()))
        for suspect in (self._calls[at] for at in calls[:1]):
            alike = [at for at in self._calls if flow.parts[at].op == flow.parts[suspect].op]
            near = sorted(alike, key=lambda at: abs(at - suspect))
            for kept in ([suspect], near[:3], alike, _ancestors(flow, [suspect])):
                yield replace(self.cut(set(self._calls) - set(kept)), passes=passes)
        yield replace(flow, passes=passes)

    def removals(self) -> Iterator[Flow]:
        flow, calls = self._flow, self._calls
        yield from (_resized(flow, size) for size in (2, 3) if size < flow.world_size)
        # Either makes every later compile twice as slow.
        yield replace(flow, options={k: v for k, v in flow.options.items() if k not in ("dynamic", "reuse")})
        yield replace(flow, parts=tuple(part.with_options({"grad": None, "checkpoint": None}) for part in flow.parts))
        if len(calls) > _FEW:
            for parts in (2, 4):
                yield from (
                    self.cut(calls[len(calls) * n // parts : len(calls) * (n + 1) // parts])
                    for n in reversed(range(parts))
                )
        yield replace(flow, passes={name: OFF for name in flow.passes if name in self._cheap})
        yield from (replace(flow, passes=_without(flow.passes, n)) for n in flow.passes if n not in self._cheap)
        yield from (self.cut([at]) for at in reversed(calls))
        yield self.cut(self._steps)
        yield replace(flow, options={}, parts=tuple(replace(part, options={}) for part in flow.parts))
        yield from (self.cut([at]) for at in reversed(self._steps))
        yield from (self._bypassed(at) for at in reversed([*self._steps, *calls]) if flow.users(at))
        yield from (replace(flow, options=_without(flow.options, name)) for name in flow.options)
        for name in dict.fromkeys(name for part in flow.parts for name in part.options):
            holders = [at for at, part in enumerate(flow.parts) if name in part.options]
            yield replace(flow, parts=tuple(part.with_options({name: None}) for part in flow.parts))
            if len(holders) > 1:
                yield from (flow.with_part(at, flow.parts[at].with_options({name: None})) for at in holders)

    def substitutions(self) -> Iterator[Flow]:
        flow = self._flow
        yield from (replace(flow, passes={**flow.passes, name: ON}) for name, v in flow.passes.items() if v != OFF)
        for at in self._steps:
            if flow.parts[at].op != "scale" and len(flow.parts[at].of) == 1:
                yield flow.with_part(at, replace(flow.parts[at], op="scale").with_options({"dtype": None}))

    def cut(self, places: Iterable[int]) -> Flow:
        gone = set(places)
        parts = [self._stand_ins[at] if at in gone else part for at, part in enumerate(self._flow.parts)]
        # A step that was there only for a call that is cut would otherwise become a result.
        for at in reversed(self._steps) if not gone.isdisjoint(self._calls) else ():
            if (users := self._flow.users(at)) and gone.issuperset(users):
                gone.add(at)
                parts[at] = self._stand_ins[at]
        return pruned(replace(self._flow, parts=tuple(parts)))

    def _bypassed(self, place: int) -> Flow:
        """What used this part uses its first operand."""
        parts = list(self._flow.parts)
        operand, parts[place] = parts[place].of[0], self._stand_ins[place]
        parts = [replace(part, of=tuple(operand if at == place else at for at in part.of)) for part in parts]
        return pruned(replace(self._flow, parts=tuple(parts)))


def pruned(flow: Flow) -> Flow:
    """Without the parts that neither feed a call nor stem from one."""
    downstream = set(flow.call_places)
    for at, part in enumerate(flow.parts):
        downstream |= {at} if not downstream.isdisjoint(part.of) else set()
    places = {old: new for new, old in enumerate(sorted(_ancestors(flow, downstream)))}
    parts = (replace(flow.parts[old], of=tuple(places[at] for at in flow.parts[old].of)) for old in places)
    return replace(flow, parts=tuple(parts))


def _ancestors(flow: Flow, places: Iterable[int]) -> set[int]:
    """With these themselves."""
    found = set(places)
    for at in reversed(range(len(flow.parts))):
        found |= set(flow.parts[at].of) if at in found else set()
    return found


def _resized(flow: Flow, world_size: int) -> Flow:
    def size(old: int) -> int:
        return world_size * size(old // flow.world_size) if old % flow.world_size == 0 else old

    parts = tuple(replace(p, shape=tuple(map(size, p.shape))) if p.op == INPUT else p for p in flow.parts)
    odd = {"odd_rank": min(int(flow.options["odd_rank"]), world_size - 1)} if "odd_rank" in flow.options else {}
    return replace(flow, parts=parts, world_size=world_size, options={**flow.options, **odd})


def _without(table: Mapping[str, object], name: str) -> dict:  # type: ignore[type-arg]
    return {key: value for key, value in table.items() if key != name}
