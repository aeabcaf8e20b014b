"""Names a finding after what its minimal case still needs, and drafts the entry that would match it."""

import hashlib
import re

from packaging.version import Version

from harness._case import PLAIN_DTYPE, Case
from harness._judge.verdict import Judgement
from harness._modes import EAGER, uses_inductor
from harness._render.builder import call_traits, case_traits
from harness._render.program import Program
from harness._triage.known import Entry

_LONGEST_ID = 200  # bytes
_VAGUE = {"long", "multi_dim"}  # follow from other traits, such as a layout, more often than they matter


def layer(mode: str) -> str:
    """Faults that show in the cheap compiled modes belong to tracing, whichever backend compiles."""
    return mode if mode == EAGER or uses_inductor(mode) else "compiled"


def essential_traits(case: Case, calls: slice = slice(None)) -> list[str]:
    traits = case_traits(case).union(*map(call_traits, case.calls[calls]))
    return sorted(t for t in traits if not t.startswith(("op=", "odd_rank=")) and t != f"dtype={PLAIN_DTYPE}")


def _telling_traits(program: Program) -> list[str]:
    traits = essential_traits(program.case) if program.case else []
    return [trait for trait in traits if trait not in _VAGUE] or traits


def finding_id(program: Program, mode: str, verdict: str) -> str:
    words = [trait.removesuffix("=yes").replace("=", "_") for trait in _telling_traits(program)]
    return as_id("-".join(["+".join(program.operations), layer(mode), verdict, *words]))


def as_id(name: str) -> str:
    """Fit to name a file. A name that has to change gets a hash, so that two never become one."""
    safe = re.sub(r"[^\w.+-]", "_", name).encode()[:_LONGEST_ID].decode(errors="ignore")
    return safe if safe == name else f"{safe}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:6]}"


def title(program: Program, mode: str, verdict: str) -> str:
    symptom = {
        "wrong": "is silently wrong",
        "error": "raises",
        "accepted": "accepts an invalid call",
        "hang": "hangs",
        "crash": "crashes",
        "graph-break": "breaks the graph",
    }[verdict]
    place = {EAGER: "in eager", "compiled": "when compiled"}.get(layer(mode), f"under {mode}")
    traits = ", ".join(_telling_traits(program))
    text = f"{' then '.join(program.operations)} {symptom} {place}" + (f" with {traits}" if traits else "")
    return text + (f", even with {program.patch}" if program.patch else "")


def draft_entry(
    name: str, program: Program, judgement: Judgement, modes: list[str], transport: str, torch: str
) -> Entry:
    case = program.case
    assert case is not None
    options = sorted({*case.options, *(name for call in case.calls for name in call.options)} - {"odd_rank"})
    fallback = "dtype" if case.dtype != PLAIN_DTYPE else "shape" if case.calls[-1].shape != (2,) else "world_size"
    traits = essential_traits(case, slice(-1, None))
    release = Version(torch).public
    return Entry(
        id=name,
        title=title(program, modes[0], judgement.verdict),
        cause="Not yet looked into.",
        basis="unspecified",
        ops=[program.op],
        backends=[transport] if EAGER in modes else [],
        seen_on=[release] if re.fullmatch(r"\d+\.\d+\.\d+", release) else [],
        modes=modes,
        verdicts=[judgement.verdict],  # type: ignore[list-item]
        traits=traits,
        error=re.sub(r"([.^$*+?|])", r"\\\1", judgement.signature) or ("." if judgement.verdict == "error" else ""),
        symptoms=sorted(judgement.symptoms),
        trigger=(options or [fallback]) if traits and judgement.verdict in ("wrong", "hang", "crash") else [],
        witness=case,
    )
