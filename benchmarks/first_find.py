"""Seconds until each well-known fault was found and shrunk, in runs made with --strict.

With no run named, it makes one: the nightly profile for 15 minutes on 2 and 3 ranks.
"""

import subprocess
import sys
from dataclasses import dataclass

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from harness._families.collective.family import Collectives
from harness._patterns import all_hold
from harness._settings import shipped_cases
from harness._store.reader import StoredRun
from harness._triage.identity import layer


@dataclass(frozen=True)
class Fault:
    name: str
    layer: str
    verdicts: str
    traits: str  # of a finding's minimal case
    torch: str = ""


GATHER, SCATTER = "op=dist.all_gather_into_tensor", "op=dist.reduce_scatter_tensor"
FAULTS = (
    Fault("stacked gather, eager", "eager", "error", f"{GATHER} form=stack"),
    Fault("stacked gather, compiled", "compiled", "error", f"{GATHER} form=stack"),
    Fault("stacked reduce_scatter, eager", "eager", "error crash", f"{SCATTER} form=stack"),
    Fault("stacked reduce_scatter, compiled", "compiled", "error", f"{SCATTER} form=stack"),
    Fault("gather of a 0-d tensor", "eager", "error", f"{GATHER} scalar"),
    Fault("output of another dtype", "compiled", "accepted", f"{GATHER} invalid=dtype"),
    Fault("oversized output", "compiled", "accepted", f"{GATHER} invalid=extra_dim"),
    Fault("negative gather_dim", "eager", "error", "op=funcol.all_gather_tensor dim=negative unit_dim", ">=2.11,<2.16"),
    Fault("permute_tensor on a matrix", "eager", "error", "op=funcol.permute_tensor multi_dim"),
    Fault("all_reduce on a stepped view", "eager", "wrong", "op=dist.all_reduce *layout=stepped"),
    Fault("all_to_all_single, channels_last", "eager", "wrong", "op=dist.all_to_all_single *layout=channels_last"),
    Fault("broadcast, layouts differ by rank", "inductor", "wrong", "op=funcol.broadcast mixed_strides"),
    Fault("bool SUM stores the byte 2", "eager", "wrong", "op=*.all_reduce dtype=bool reduction=sum"),
    Fault("two reductions merged on one rank", "compiled", "wrong hang crash", "source=odd_* grad=*"),
    Fault("all_reduce, transposed, late peer", "inductor", "wrong", "op=*.all_reduce strided", "<2.10"),
)


def first_find(fault: Fault, stored: StoredRun, traits: dict[str, list[frozenset[str]]]) -> str:
    if not SpecifierSet(fault.torch).contains(Version(stored.run.environment["torch"]).base_version):
        return "absent"
    times = [
        finding.found_after
        for finding in stored.findings()
        if finding.state == "new"
        and finding.verdict in fault.verdicts.split()
        and layer(finding.first_layer) == fault.layer
        and any(all_hold(fault.traits.split(), each) for each in traits[finding.id])
    ]
    return f"{min(times):.0f}" if times else "MISSED"


def main() -> None:
    if not (folders := sys.argv[1:]):
        flags = ["--strict", "--profile=nightly", "--budget=15m", "--world-sizes=2,3"]
        subprocess.run([sys.executable, "-m", "harness", "run", *flags], stdout=subprocess.DEVNULL)
        folders = ["reports/latest"]
    family, runs = Collectives(shipped_cases()), [StoredRun.open(folder) for folder in folders]
    traits = [{f.id: list(family.subject(family.load(f.spec)).traits) for f in run.findings()} for run in runs]
    print("| fault |", *(f"{run.run.environment['torch'].partition('+')[0]}, seed {run.run.seed} |" for run in runs))
    print("|---" * (len(runs) + 1) + "|")
    for fault in FAULTS:
        print(f"| {fault.name} |", *(f"{first_find(fault, *pair)} |" for pair in zip(runs, traits, strict=True)))


if __name__ == "__main__":
    main()
