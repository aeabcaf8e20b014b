"""Makes `pytest cases/` a conformance run. The plugin does nothing for other paths."""

pytest_plugins = ["harness._cli.plugin"]
