# Every target sets up what it needs. The tools live in .venv; other torch releases in the user's cache.
DEVICE ?= cpu
PROFILE ?= quick
MATRIX ?= nightly.toml
BOOTSTRAP ?= python3
BIN := .venv/bin
READY := .venv/ready
CONFORM := $(BIN)/conform

# Prints the interpreter under test. With nothing chosen, conform takes the active environment's.
ifneq ($(PYTHON),)
UNDER_TEST = echo '$(PYTHON)'
else ifneq ($(TORCH),)
UNDER_TEST = $(CONFORM) env '$(TORCH)' --device $(DEVICE)
else ifneq ($(filter xla tpu,$(DEVICE)),)
UNDER_TEST = if "$${VIRTUAL_ENV:-$$CONDA_PREFIX}/bin/pip" show -q torch-xla >/dev/null 2>&1; then :; \
	else $(CONFORM) env --device $(DEVICE); fi
else
UNDER_TEST = true
endif
FLAGS = --device $(DEVICE) --profile $(PROFILE) $(if $(filter-out 0 no false,$(FIX)),--fix) $(ARGS)

.PHONY: conform setup test test-slow lint nightly upgrade report mutants bench first-find soak docs

conform: $(READY)
	@python=$$($(UNDER_TEST)) && $(CONFORM) run $${python:+--python "$$python"} $(FLAGS)

setup: $(READY)

$(READY): pyproject.toml
	@echo "Setting up .venv"
	@$(BOOTSTRAP) -m venv .venv
	@$(BIN)/pip install --quiet torch==2.13.0 --editable '.[dev]'
	@touch $@

test: $(READY)
	python=$$($(UNDER_TEST)) && CONFORM_PYTHON=$$python $(BIN)/pytest -m 'not slow' $(ARGS)

test-slow: $(READY)
	python=$$($(UNDER_TEST)) && xla=$$($(CONFORM) env --device xla) && \
	CONFORM_PYTHON=$$python CONFORM_XLA_PYTHON=$$xla $(BIN)/pytest -m slow $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

nightly: $(READY)
	$(CONFORM) matrix $(MATRIX) $(ARGS)

report: $(READY)
	$(CONFORM) report $(RUNS) $(ARGS)

# A finding in either run is no reason to stop: the diff is the answer.
upgrade: $(READY)
	@test -n '$(FROM)' -a -n '$(TO)' || { echo 'Name two releases: make upgrade FROM=2.9.0 TO=2.13.0' >&2; exit 2; }
	@old=$$($(CONFORM) env '$(FROM)' --device $(DEVICE)) && new=$$($(CONFORM) env '$(TO)' --device $(DEVICE)) && \
	out=reports/upgrade-$(FROM)-$(TO)-$$(date -u +%Y%m%d-%H%M%S) && \
	{ $(CONFORM) run --python "$$old" --out $$out/old $(FLAGS) || test -f $$out/old/run.json; } && \
	{ $(CONFORM) run --python "$$new" --out $$out/new --cases-from $$out/old $(FLAGS) || test -f $$out/new/run.json; } && \
	$(CONFORM) diff $$out/old $$out/new --out $$out

mutants: $(READY)
	$(BIN)/python benchmarks/mutants.py --profile $(PROFILE) $(ARGS)
	$(BIN)/python benchmarks/hiding.py

bench: $(READY)
	$(BIN)/python benchmarks/throughput.py $(ARGS)
	$(BIN)/python benchmarks/report_size.py

first-find: $(READY)
	$(BIN)/python benchmarks/first_find.py $(RUNS)

soak: $(READY)
	$(BIN)/python benchmarks/soak.py $(ARGS)

docs: $(READY)
	$(BIN)/python -m harness._triage.findings_doc > docs/findings.md
