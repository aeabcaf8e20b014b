"""The families. A new one is a module, and a line here."""

from collections.abc import Mapping
from typing import Any

from harness._families.base import Family
from harness._families.collective.family import Collectives
from harness._families.dataflow.family import Dataflow
from harness._families.dtensor.family import DTensors
from harness._families.script import Scripts
from harness._families.training import Trainings

Families = Mapping[str, Family[Any]]

FAMILIES: dict[str, type[Family[Any]]] = {
    Collectives.name: Collectives,
    Dataflow.name: Dataflow,
    DTensors.name: DTensors,
    Scripts.name: Scripts,
    Trainings.name: Trainings,
}
