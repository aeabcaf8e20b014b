# Every target sets up what it needs. The tools live in .venv; other torch releases in the user's cache.
DEVICE ?= cpu
PROFILE ?= quick
MATRIX ?= nightly.toml
BOOTSTRAP ?= python3
WHEELS ?= wheels
BIN := .venv/bin
READY := .venv/ready
# It holds the folder of the development tools.
TOOLS := .venv/tools
SETUP := -m harness._run.bootstrap
DEV = $$(cat $(TOOLS))
CONFORM := $(BIN)/conform
# A test mostly waits for one process at a time, so two files share two cores well. A file's tests share its runs.
PYTEST = $(DEV)/pytest -n 2 --dist loadfile
GOALS := $(or $(MAKECMDGOALS),conform)

# Prints the activated environment's interpreter if it has the module $(1), and fails if not. The folder $(2) is passed over.
active = for prefix in "$$VIRTUAL_ENV" "$$CONDA_PREFIX"; do \
	test -n "$$prefix" && ! test "$$prefix" -ef '$(2)' && \
	"$$prefix/bin/python" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("$(1)"))' 2>/dev/null && \
	echo "$$prefix/bin/python" && break; done

# Prints the machine's interpreter if it has a torch for the device, as a GPU container's has, and fails if not.
machines = $(BOOTSTRAP) $(SETUP) python $(DEVICE) 2>/dev/null
own = { $(call active,torch,.venv) || $(machines); }

# Prints the interpreter under test. With nothing chosen, conform takes .venv's.
ifneq ($(PYTHON),)
UNDER_TEST = echo '$(PYTHON)'
else ifneq ($(TORCH),)
UNDER_TEST = $(CONFORM) env '$(TORCH)' --device $(DEVICE)
else ifeq ($(DEVICE),cuda)
UNDER_TEST = $(own) || $(CONFORM) env --device cuda
else ifneq ($(filter xla tpu,$(DEVICE)),)
UNDER_TEST = $(call active,torch_xla) || $(machines) || $(CONFORM) env --device $(DEVICE)
else
UNDER_TEST = $(if $(filter conform,$@),$(own) ||) true
endif
FLAGS = --device $(DEVICE) --profile $(PROFILE) $(if $(filter-out 0 no false,$(FIX)),--fix) \
	$(if $(BASELINE),--baseline '$(BASELINE)') $(ARGS)

.PHONY: conform setup wheels test test-slow lint nightly upgrade report mutants bench first-find selected soak docs .gpu

conform: $(READY)
	@python=$$($(UNDER_TEST)) && $(CONFORM) run $${python:+--python "$$python"} $(FLAGS)

setup: $(READY)

wheels:
	@$(BOOTSTRAP) $(SETUP) wheels '$(WHEELS)' $(ARGS)

# A night that dies here must not leave an older one as the latest.
$(READY): pyproject.toml
	@$(if $(filter nightly,$(GOALS)),rm -f reports/nightly/latest)
	@$(BOOTSTRAP) -c 'import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 14))' 2>/dev/null || { \
	echo "Set-up needs Python 3.10 to 3.14, and $(BOOTSTRAP) is $$($(BOOTSTRAP) -V 2>&1 | grep '^Python' || echo missing);" \
	"name another, as in: make BOOTSTRAP=python3.12" >&2; exit 2; }
	@echo "Setting up .venv"
	@$(BOOTSTRAP) $(SETUP) driver '$(WHEELS)'
	@touch $@

$(TOOLS): $(READY)
	@$(BIN)/python $(SETUP) tools $@

# Before anything is fetched. A torch of the user's own is left to say what it lacks: it may drive another maker's GPU.
ifeq ($(DEVICE),cuda)
$(READY): | $(if $(or $(filter upgrade,$(GOALS)),$(if $(PYTHON),,$(filter conform test test-slow,$(GOALS)))),.gpu)
endif
.gpu:
	@{ $(if $(TORCH)$(filter upgrade,$(GOALS)),false,$(own)) || nvidia-smi -L; } >/dev/null 2>&1 || { \
	echo "DEVICE=cuda needs an NVIDIA GPU, and nvidia-smi is missing or lists none; check the driver, or leave DEVICE out" >&2; \
	exit 2; }

test: $(TOOLS)
	python=$$($(UNDER_TEST)) && CONFORM_PYTHON=$$python $(PYTEST) -m 'not slow' $(ARGS)

test-slow: $(TOOLS)
	python=$$($(UNDER_TEST)) && xla=$$($(CONFORM) env --device xla) && \
	CONFORM_PYTHON=$$python CONFORM_XLA_PYTHON=$$xla $(PYTEST) -m slow $(ARGS)

lint: $(TOOLS)
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy
	$(DEV)/lint-imports --no-cache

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

mutants: $(TOOLS)
	$(DEV)/python benchmarks/mutants.py --profile $(PROFILE) $(ARGS)
	$(DEV)/python benchmarks/beneath.py
	$(DEV)/python benchmarks/training.py mistakes
	$(DEV)/python benchmarks/training.py alarms

bench: $(TOOLS)
	$(DEV)/python benchmarks/throughput.py $(ARGS)
	$(DEV)/python benchmarks/drawn.py
	$(DEV)/python benchmarks/report_size.py
	$(DEV)/python benchmarks/training.py speed

first-find: $(TOOLS)
	$(DEV)/python benchmarks/first_find.py $(RUNS)

selected: $(TOOLS)
	$(DEV)/python benchmarks/selected.py $(or $(RUNS),reports/latest)

soak: $(TOOLS)
	$(DEV)/python benchmarks/soak.py $(ARGS)

docs: $(READY)
	$(BIN)/python -m harness._known.findings_doc > docs/findings.md
