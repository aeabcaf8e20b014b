"""The repro of a training file: the file, the code that measures it, and a main."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness._backends.base import Backend
from harness._program.forms import Source
from harness._triage.repro import TEMPLATES, header, prepared

_PACKAGE = Path(__file__).parent.parent / "_training"
# Each after those that it imports.
_MODULES = ("measures", "account", "file", "parts", "watch", "rank", "trajectory", "reference", "comparison", "layers")


def training_repro(
    source: Source,
    backend: Backend,
    *,
    title: str,
    arguments: Mapping[str, object] | None,
    tries: int,
    patches: Mapping[str, str],
    config: str,
    folders: Sequence[str],
) -> str:
    texts = ((_PACKAGE / f"{name}.py").read_text() for name in (*_MODULES, "measuring"))
    main = TEMPLATES.get_template("training_repro.py.jinja").render(
        source=source,
        backend=backend,
        arguments=arguments,
        tries=tries,
        patches=patches,
        config=config,
        measuring=re.sub(r"(?m)^from harness\..*\n", "", "\n".join(texts)),
    )
    return header(title) + prepared(source, folders, backend, patches) + main
