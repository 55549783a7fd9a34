PYTHON ?= python3
VENV ?= .venv
VENVS ?= .venvs
JOBS ?= 2
BIN := $(VENV)/bin
PYTEST := pytest -q --numprocesses $(JOBS)
# By default the files with the fewest tests run last, and those include the slowest.
BY_FILE := --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-lowest test-newest docs site lint types

demo: $(VENV)/installed
	$(BIN)/gatework demo

# The test processes share the cores, so their idle threads must sleep instead of spinning.
test test-lowest test-newest docs: export OMP_WAIT_POLICY = passive
test test-lowest test-newest docs: export OPENBLAS_NUM_THREADS = 1

test: $(VENV)/installed
	$(BIN)/$(PYTEST) $(BY_FILE)

# These resolve the bounds in pyproject.toml, not requirements.txt, into a new environment.
test-lowest: RESOLUTION = lowest-direct
test-newest: RESOLUTION = highest
test-lowest test-newest: test-%:
	$(PYTHON) -m venv --clear $(VENVS)/$*
	$(VENVS)/$*/bin/pip install --quiet uv
	$(VENVS)/$*/bin/uv pip install --python $(VENVS)/$* --resolution $(RESOLUTION) --editable ".[dev]"
	$(VENVS)/$*/bin/$(PYTEST) $(BY_FILE)

docs: site
	$(BIN)/$(PYTEST) --dist worksteal -m docs

site: $(VENV)/installed
	$(BIN)/mkdocs build --strict

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache

types: $(VENV)/installed
	$(BIN)/mypy

$(VENV)/installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --requirement requirements.txt --editable ".[dev,docs]"
	touch $@
