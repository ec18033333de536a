# Each target sets up what it needs in .venv. PYTHON must be 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin
# Compiling every module of torch up front takes longer than compiling the few that get imported.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
# That only pays if Python may keep what it compiles, which some containers forbid.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-oldest lint gpu

demo: .venv/installed
	$(BIN)/python -m comet_graph.demo

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile --durations 10

# The same tests, on the oldest version of each dependency that pyproject.toml allows. Those need Python 3.11 or 3.12.
test-oldest: .venv-oldest/installed
	OMP_NUM_THREADS=1 .venv-oldest/bin/python -m pytest -q -n 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# The checks and benchmarks that need a CUDA device.
gpu: .venv/installed-dev
	$(BIN)/python benchmarks/gpu.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch .venv/installed $@

.venv-oldest/installed: pyproject.toml .ci/oldest.py
	$(PYTHON) -m venv --clear .venv-oldest
	$(PYTHON) .ci/oldest.py > .venv-oldest/constraints.txt
	.venv-oldest/bin/python -m pip install --quiet --no-compile --constraint .venv-oldest/constraints.txt --editable '.[dev]'
	touch $@
