"""Where a case could show a fault, and what else there is to cover."""

from collections.abc import Sequence

from harness._families.collective import options
from harness._families.collective.build import Built
from harness._families.collective.strategy import PAST_VECTOR_WIDTHS
from harness._program.traits import option_trait
from harness._weights import ORDINARY, RARE

_ALWAYS = dict.fromkeys(("ndim=1", "ndim=2", "ndim=3", "ndim=4", "unit_dim", "past_vector", "several_calls"), ORDINARY)
_ALWAYS |= dict.fromkeys(("scalar", "large", "empty"), RARE)


def reach(built: Built, traits: Sequence[frozenset[str]]) -> tuple[frozenset[str], bool, dict[str, float]]:
    """A Subject's `covers`, `telling` and `goals`. They concern its last call, which is the one searched."""
    call, own = built.program.calls[-1], traits[-1]
    goals = dict(_ALWAYS)
    for at in (len(traits) - 1, None):
        for option in built.choices[at].offered.values():
            goals |= {option_trait(option.name, value): min(option.chance, ORDINARY) for value in option.values[1:]}
    # With any of these, no data goes between ranks in compiled code, or nothing looks at what arrives.
    blunting = {
        options.INVALID.name: call.must_reject,
        options.GROUP.name: "lone_member" in own,
        options.BEFORE_GRAPH.name: f"{options.BEFORE_GRAPH.name}=yes" in own,
        options.RESULT.name: f"{options.RESULT.name}=unused" in own,
        "empty": "empty" in own,
    }
    if causes := [name for name, holds in blunting.items() if holds]:
        # Each would hide a fault of the others.
        return frozenset(t for t in own if [t.partition("=")[0]] == causes), False, goals
    past_vector = max(built.case.shapes[-1], default=0) >= PAST_VECTOR_WIDTHS[0]
    return own | ({"past_vector"} if past_vector else set()), True, goals
