# Every target sets up .venv first, if it has to.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
READY := .venv/.ready

.PHONY: st test lint format setup

# The main job: compile our kernels, execute them and compare them with their goldens. ARGS go to pytest.
st: $(READY)
	$(BIN)/pytest st -n auto --strict-findings $(ARGS)

# The harness's own tests, and the main job.
test: st
	$(BIN)/pytest tests -n auto

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(READY)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

setup: $(READY)

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet '$(TORCH)'
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
